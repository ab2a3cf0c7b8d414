from collections import Counter

from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import Load
from tokenloom_worker.scheduling.texts import TextQueue


def queue_of(step_tokens, *requests):
    queue = TextQueue(step_tokens)
    for key, (lengths, fields) in enumerate(requests):
        queue.add(key, PoolRequest(b"", lengths, **fields))
    return queue


def listed(pieces):
    return [(piece.job.key, list(piece.texts)) for piece in pieces]


def test_steps_are_filled_by_tokens_across_requests_and_a_longer_text_runs_alone():
    queue = queue_of(500, ([300, 150, 100], {}), ([50, 300], {}), ([900], {}))
    assert [listed(queue.plan()) for _ in range(4)] == [[(0, [0, 1]), (1, [0])], [(0, [2]), (1, [1])], [(2, [0])], []]


def test_priority_comes_first_and_then_whole_requests_before_parts_of_large_ones():
    queue = queue_of(300, ([300], {"bulk": True}), ([300], {"priority": 1}), ([300], {}), ([300], {"priority": -1}))
    assert [queue.plan()[0].job.key for _ in range(4)] == [3, 2, 0, 1]


def test_short_requests_have_steps_of_their_own_unless_they_are_less_urgent():
    queue = queue_of(500, ([9], {"bulk": True}), ([9], {}), ([9], {"priority": 1}), ([5, 5], {}))
    assert listed(queue.plan_short(queue.most_urgent_long())) == [(1, [0]), (3, [0, 1])]
    assert queue.load == Load(running=2, waiting=2)
    assert listed(queue.plan()) == [(0, [0])]


def test_tenants_share_the_tokens_by_their_weights():
    queue = queue_of(100, ([100] * 99, {"tenant": "a"}), ([50] * 199, {"tenant": "b", "tenant_weight": 3}))
    tokens = Counter()
    for piece in (piece for _ in range(40) for piece in queue.plan()):
        tokens[piece.job.request.tenant] += len(piece.tokens)
    assert tokens == {"a": 1000, "b": 3000}


def test_an_aborted_request_leaves_nothing_behind():
    queue = queue_of(300, ([300, 300], {}), ([300], {}))
    queue.plan()
    assert [queue.remove(key) for key in (0, 1, 1)] == [True, True, False]
    assert (queue.load, queue.plan()) == (Load(), [])
