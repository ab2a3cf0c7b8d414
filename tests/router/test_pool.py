"""The choice of worker, and what workers remember for it."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stand_in_worker import CARD
from tokenloom.protocol.images import PlacedImage
from tokenloom.protocol.prefixes import prefix_marks
from tokenloom.protocol.tokens import AdapterVersion, Sampling, SlotDemand, TokenRequest
from tokenloom_router.fleet.pool import Member, Needs, Pool
from tokenloom_worker.server.cached_prefixes import PrefixNotes


def prefix_hashes_of(prompt, **fields):
    return prefix_marks(TokenRequest(prompt, Sampling(max_tokens=1), **fields))


def pool_of(order, policy="cache-aware", **card):
    pool = Pool(policy)
    for number, name in enumerate(order):
        pool.add(Member(f"w{name}", number, replace(CARD, **card), serves_adapters=True))
    return pool


def place(pool, priority=0, **needs):
    member, _ = pool.choose(Needs(demand=SlotDemand(priority=priority), **needs))
    pool.note_prefix_hashes(member, needs.get("marks", ()), ())
    member.own[priority] += 1
    pool.refresh(member)
    return member.address


def test_prompts_share_marks_as_far_as_they_could_share_cached_blocks():
    prompt, image = list(range(300)), PlacedImage(b"", b"digest", 1, [100])
    marks = prefix_hashes_of(prompt)
    assert len(marks) == 5

    def shared(other):
        return len(set(marks) & set(other))

    assert shared(prefix_hashes_of([*prompt, *prompt])) == 5
    assert shared(prefix_hashes_of([*prompt[:191], 0, *prompt[192:]])) == 3
    assert shared(prefix_hashes_of(prompt, images=[image])) == 2
    assert (
        shared(prefix_hashes_of(prompt, cache_salt="s"))
        == shared(prefix_hashes_of(prompt, adapter=AdapterVersion("a", "1")))
        == 0
    )


def test_a_worker_remembers_what_fits_its_cache_and_forgets_continuations_before_their_prefix():
    notes, (a, b) = PrefixNotes(400), (prefix_hashes_of([token] * 256) for token in (1, 2))
    assert notes.note(a, 256) == dict.fromkeys(a, True)
    assert notes.note(a, 256) == {}
    assert notes.note(b, 256) == dict.fromkeys(b, True) | {a[4]: False, a[3]: False}


def test_the_longest_cached_prefix_wins_among_idle_workers():
    pool, marks = pool_of("abc"), prefix_hashes_of(list(range(1024)))
    for member, held in zip(pool.members, (3, 9, 0), strict=True):
        pool.note_prefix_hashes(member, marks[:held], ())
    assert pool.choose(Needs(marks=marks)) == (pool.members[1], "prefix")
    pool.note_prefix_hashes(pool.members[1], (), marks[1:])
    assert pool.choose(Needs(marks=marks)) == (pool.members[0], "prefix")


def test_a_hot_prefix_stays_on_one_worker_at_first_and_then_spills_to_all():
    pool, marks = pool_of("abcd"), prefix_hashes_of(list(range(1024)))
    placed = [place(pool, marks=marks) for _ in range(60)]
    assert len(set(placed[:4])) == 1
    assert sorted(Counter(placed).values()) == [15] * 4


def test_no_prefix_is_worth_a_wait_while_another_worker_has_a_free_seat():
    pool, marks = pool_of("ab", max_batch_size=2), prefix_hashes_of(list(range(50_000)))
    first, second, third = (place(pool, marks=marks) for _ in range(3))
    assert first == second != third


def test_routers_that_list_workers_in_any_order_send_a_new_prefix_to_the_same_one_and_spread_prefixes():
    pools, prompts = [pool_of(order) for order in ("abcd", "cadb")], [[token] * 64 for token in range(200)]
    first, second = (
        [pool.choose(Needs(marks=prefix_hashes_of(each)))[0].address for each in prompts] for pool in pools
    )
    assert first == second
    assert min(Counter(first)[f"w{name}"] for name in "abcd") > 30


def test_round_robin_takes_turns_whatever_the_cache_holds():
    pool, marks = pool_of("abc", "round-robin"), prefix_hashes_of(list(range(1024)))
    assert [place(pool, marks=marks) for _ in range(4)] == ["wa", "wb", "wc", "wa"]


def test_a_full_worker_still_takes_the_more_urgent_the_resumed_and_one_of_a_router_that_has_none():
    pool = pool_of("a", max_batch_size=4)
    pool.members[0].others = {0: 100}
    pool.refresh(pool.members[0])
    assert place(pool) == "wa"
    assert pool.choose(Needs()) is None
    assert pool.choose(Needs(resumed=True))
    assert [place(pool, priority=-1) for _ in range(5)] == ["wa"] * 5
    assert pool.choose(Needs(demand=SlotDemand(priority=-1))) is None


workers = st.lists(st.tuples(st.integers(0, 6), st.sampled_from([100, 200]), st.booleans()), min_size=1, max_size=8)


@pytest.mark.parametrize("policy", ["cache-aware", "least-loaded", "round-robin"])
@given(workers=workers, context=st.sampled_from([100, 150, 250]))
def test_a_choice_has_room_and_fits_whenever_some_worker_does_also_after_others_left(policy, workers, context):
    pool, marks, able = Pool(policy), prefix_hashes_of([1] * 512), []
    for number, (choices, length, leaves) in enumerate(workers):
        card = replace(CARD, max_batch_size=4, max_model_len=length)
        pool.add(member := Member(str(number), number, card, own=+Counter({0: choices})))
        held = marks[: number % 4 * 2]
        pool.note_prefix_hashes(member, held, ())
        if leaves:
            pool.remove(member, held)
        elif choices < 5 and context <= length:
            able.append(member)
    chosen = pool.choose(Needs(context=context, marks=marks))
    assert chosen[0] in able if able else chosen is None
    if able and policy == "least-loaded":
        assert chosen[0] is min(able, key=lambda member: member.own[0])


def test_a_request_that_filters_tokens_never_goes_to_a_worker_that_would_ignore_that():
    pool = pool_of("ab")
    assert not pool.suits(Needs(filters_tokens=True))
    pool.members[1].filters_tokens = True
    assert {place(pool, filters_tokens=True) for _ in range(5)} == {"wb"}


def test_a_turn_goes_where_the_last_one_is_kept_until_that_batch_is_full():
    pool = pool_of("ab", max_batch_size=4)
    pool.note_prefix_hashes(pool.members[1], [77], ())
    assert [place(pool, previous_turn=77) for _ in range(5)] == ["wb"] * 4 + ["wa"]
