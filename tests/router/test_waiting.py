"""Requests that wait in a router, whose workers are sessions with no connection."""

import asyncio
from collections import Counter

import pytest

from tests.support.offline_router import Router, in_loop, settle
from tests.support.stand_in_worker import CARD
from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from tokenloom.protocol.tokens import FinishReason
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.line import Line, Ticket
from tokenloom_router.fleet.pool import Member, Needs, Pool
from tokenloom_router.fleet.quarantine import Loss
from tokenloom_router.keys import ANYONE


def sent(session):
    """What the worker has got since the last call, once it has answered any ping."""
    session.read(pb.Update(others=session.others))
    submits = list(session._outbox.submit)
    session._outbox.Clear()
    return submits


async def generate(session, submit, count):
    """As a worker would, which ends a choice at `max_tokens`."""
    done = len(submit.choices[0].generated)
    end = min(done + count, submit.sampling.max_tokens)
    finish = FinishReason.LENGTH if end == submit.sampling.max_tokens else None
    tokens = [10 + position % 200 for position in range(done, end)]
    session.read(pb.Update(events=[pb.Event(key=submit.key, token_ids=tokens, finish_reason=finish)]))
    await settle()


def keyed(folder, keys):
    (folder / "keys").write_text(keys)
    return Router(api_keys_file=str(folder / "keys"))


@in_loop
async def test_one_request_that_fills_a_worker_keeps_no_other_from_it_but_equals_still_wait_in_the_router():
    router = Router()
    worker = router.join(0)
    for n in (128, 128, 128, 128, 1):
        await router.ask(n=n)
    # Three that are cut down to half a batch each fill its 1.25 batches. The small one passes the fourth.
    assert [len(each.choices) for each in sent(worker)] == [128, 128, 128, 1]
    await router.call(200)
    assert len(sent(worker)) == 80 - 4


@in_loop
async def test_a_key_gets_its_share_of_a_worker_that_another_key_fills(tmp_path):
    router = keyed(tmp_path, "flood name=flood\nheavy name=heavy weight=3")
    worker = router.join(0)
    for key in ["flood"] * 100 + ["heavy"] * 100:
        await router.ask(key)
    assert Counter((each.tenant, each.tenant_weight) for each in sent(worker)) == {("flood", 1): 80, ("heavy", 3): 60}


@in_loop
async def test_a_large_request_that_came_through_another_router_keeps_none_from_the_worker():
    router = Router()
    worker = router.join(0)
    worker.read(pb.Update(others={0: 128}, other_requests=[{"tenant_weight": 1, "choices": 128, "requests": 1}]))
    await router.call(10)
    assert worker.own.total() == 10


@in_loop
async def test_prompts_and_answers_count_against_a_keys_limits_and_no_other_keys(tmp_path):
    router = keyed(tmp_path, "small tokens_per_minute=100 max_choices=2\nother")
    worker = router.join(0)
    first = await router.ask("small", prompt_token_ids=[20] * 60)
    with pytest.raises(ResourceExhaustedError, match="1 of its 2 choices"):
        await (await router.ask("small", n=2))
    await generate(worker, *sent(worker), 50)
    assert (await first).usage.completion_tokens == 50
    with pytest.raises(ResourceExhaustedError, match="100 tokens per minute"):
        await (await router.ask("small"))
    await router.ask("other")
    assert len(sent(worker)) == 1


@in_loop
async def test_a_worker_with_a_short_context_gets_what_fits_it_and_lowers_no_limit():
    router = Router(routing="least-loaded")
    short, long = router.join(0, max_model_len=512), router.join(1, max_model_len=8192)
    for length in (4000, 463, 462):
        await router.ask(prompt_token_ids=[20] * length)
    assert [[len(each.prompt) for each in sent(worker)] for worker in (short, long)] == [[462], [4000, 463]]
    with pytest.raises(InvalidArgumentError, match="8192"):
        await (await router.ask(prompt_token_ids=[20] * 8192))


@in_loop
async def test_an_answer_of_open_length_moves_on_when_it_outgrows_a_short_context():
    router = Router(routing="least-loaded")
    short, long = router.join(0, max_model_len=512), router.join(1, max_model_len=1000)
    answer = await router.ask(max_tokens=None)
    [first] = sent(short)
    assert first.sampling.max_tokens == 511
    await generate(short, first, 511)
    await generate(long, *sent(long), 1000)
    [choice] = (await answer).choices
    assert choice.token_ids == [10 + position % 200 for position in range(999)]
    assert choice.finish_reason == FinishReason.LENGTH


@in_loop
async def test_after_a_crash_a_running_stream_goes_on_at_once_and_a_new_request_waits_until_a_worker_is_spare():
    router = Router()
    first = router.join(0)
    await router.ask(prompt_token_ids=[1])
    await generate(first, *sent(first), 5)
    for token in (2, 3):
        await router.ask(prompt_token_ids=[token])
    last = router.join(1)
    await router.lose(first)
    assert [each.prompt for each in sent(last)] == [[1]]
    new = router.join(0)
    await settle()
    assert sorted(len(sent(worker)) for worker in (last, new)) == [0, 2]


@in_loop
async def test_a_request_that_keeps_crashing_workers_leaves_one_alive_while_they_are_replaced():
    router = Router()
    workers = [router.join(0), router.join(1)]
    answer = await router.ask()
    for _ in range(3):
        [victim] = (worker for worker in workers if sent(worker))
        await router.lose(victim)
        workers.remove(victim)
        assert not sent(workers[0])
        workers.append(router.join(victim.number))
        await settle()
    with pytest.raises(UnavailableError, match="3 workers in a row"):
        await answer


@in_loop
async def test_pauses_of_its_worker_neither_fail_a_request_nor_count_against_the_next_like_it():
    router = Router()
    worker = router.join(0)
    answer = await router.ask()
    for _ in range(5):
        assert sent(worker)
        await router.lose(worker, Loss.SILENCE)
        worker = router.join(0)
        await settle()
    await router.ask()
    resumed, _ = sorted(sent(worker), key=lambda each: each.key)
    await generate(worker, resumed, 50)
    assert (await answer).usage.completion_tokens == 50


@pytest.mark.parametrize(
    ("left", "reason"),
    [
        ({"fingerprint": "new"}, "the workers that are left have other weights"),
        ({"fingerprint": "new", "dtype": "bfloat16"}, "have the dtype bfloat16 in place of float32"),
        ({"max_model_len": 32}, "it needs a context of 51 tokens, and the longest that is left is 32"),
    ],
)
@in_loop
async def test_a_stream_that_cannot_move_stays_on_a_draining_worker_and_says_why_if_that_is_lost(left, reason):
    router = Router(worker_wait=0.01)
    worker = router.join(0)
    answer = await router.ask()
    await generate(worker, *sent(worker), 5)
    router.join(1, **left)
    router.fleet.left(worker)
    worker.read(pb.Update(draining=True, hand_over=True))
    assert worker.own.total() == 1
    await router.lose(worker)
    with pytest.raises(UnavailableError, match=f"its worker was lost.*{reason}"):
        await answer


def test_a_backlog_for_the_old_version_keeps_no_request_from_the_new():
    async def scenario():
        router = Router()
        old = router.join(0, "old")
        await router.call(380)
        new = router.join(1, "new")
        await router.call(50)
        assert (old.own.total(), new.own.total()) == (80, 50)

    asyncio.run(scenario())


def test_a_backlog_for_the_only_worker_with_an_adapter_keeps_no_request_from_the_others():
    async def scenario():
        pool, placed = Pool(), []
        line, workers = Line(lambda: pool.has_room), [Member(f"w{n}", n, CARD, serves_adapters=n == 0) for n in (0, 1)]
        workers[0].own[0] = workers[0].depth
        for worker in workers:
            pool.add(worker)
        for order, adapter in enumerate(["tuned"] * 500 + [""]):
            line.enter(Ticket(ANYONE, 1, (order,), pool, Needs(adapter=adapter), placed.append))
        await settle()
        assert [worker for worker, _ in placed] == workers[1:]

    asyncio.run(scenario())


def test_a_reader_that_has_stalled_gives_up_its_place_after_its_worker_is_lost():
    async def scenario():
        router = Router(reader_timeout=0.01)
        worker = router.join(0, "only")
        await router.call(1)
        worker.read(pb.Update(events=[pb.Event(key=0, token_ids=[5])]))
        await settle()
        router.fleet.left(worker)
        worker.end(Loss.CRASH)
        with pytest.raises(ResourceExhaustedError, match="did not read its answer"):
            await asyncio.wait_for(router.calls[0], 30)
        assert router.pipeline.ledger.choices == 0

    asyncio.run(scenario())
