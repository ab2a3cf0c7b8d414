"""Requests to embed or rerank in a router, whose workers are sessions with no connection."""

import asyncio
import contextlib
import json
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.offline_router import Router, in_loop, settle
from tests.support.tokenizers import byte_level
from tokenloom.errors import (
    ContextLengthExceededError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from tokenloom.protocol.pooling import PoolingRules, Task
from tokenloom.protocol.request import Caller, RetrievalRequest
from tokenloom.protocol.tokens import FinishReason
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.quarantine import Loss
from tokenloom_router.frontends.http.json_body import parse
from tokenloom_router.frontends.retrieval import bodies

EMBEDDER = {"name": "e", "device": "cpu", "max_model_len": 600, "pooling": PoolingRules(task=Task.EMBED, dimensions=2)}
RERANKER = EMBEDDER | {"name": "r", "fingerprint": "r", "pooling": PoolingRules(task=Task.RERANK, dimensions=1)}
MANY = ["x" * (200 + index) for index in range(100)]  # about 30 parts


def start(router, texts=("Hi",), key="", **fields):
    return asyncio.create_task(router.pipeline.pool(RetrievalRequest(texts=texts, **fields), Caller(api_key=key)))


def taken(session):
    """What the worker has got since the last call, once it has answered any ping."""
    session.read(pb.Update())
    parts = list(session._outbox.pool)
    session._outbox.ClearField("pool")
    return parts


async def arriving(session):
    while not (parts := taken(session)):  # noqa: ASYNC110 (another thread may be tokenizing)
        await asyncio.sleep(0.001)
    await settle()
    return parts + taken(session)


def answer(session, parts):
    """A vector is the text's length and the worker's number."""
    for part in parts:
        values = array("f", [each for length in part.lengths for each in (length, session.number)])
        session.read(pb.Update(events=[pb.Event(key=part.key, pooled=bytes(values), finish_reason=FinishReason.STOP)]))


async def finish(call, *sessions):
    """The lengths and the workers' numbers in the answer."""
    while not call.done():
        for session in sessions:
            answer(session, reversed(taken(session)))
        await asyncio.sleep(0)
    values = array("f", call.result().values).tolist()
    return values[::2], values[1::2]


def lengths(texts):
    return [len(text) + 1 for text in texts]  # a token for each byte, and BOS


@in_loop
async def test_a_large_request_is_spread_over_the_workers_and_comes_back_in_order():
    router = Router()
    workers = [router.join(number, **EMBEDDER) for number in range(3)]
    found, numbers = await finish(call := start(router, MANY), *workers)
    assert found == lengths(MANY)
    assert set(numbers) == {0, 1, 2}
    assert call.result().prompt_tokens == sum(found)
    assert not any(worker.own or worker.bulk for worker in workers)


@in_loop
async def test_a_single_query_reaches_a_worker_at_once_however_many_large_requests_wait_for_it():
    router = Router()
    worker = router.join(0, **EMBEDDER, max_batch_size=4)
    large = [start(router, MANY) for _ in range(5)]
    while router.pipeline.queued("e") < 18:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    held = taken(worker)
    query = start(router, ["Hi"])
    await settle()
    [part] = taken(worker)
    assert ([each.bulk for each in held], part.bulk) == ([True, True], False)
    assert array("i", part.token_ids).tolist() == byte_level().encode("Hi").ids
    answer(worker, [part])
    await query
    answer(worker, held)
    for call in large:
        assert (await finish(call, worker))[0] == lengths(MANY)


@in_loop
async def test_a_request_of_a_few_parts_takes_turns_with_a_large_one_that_came_first():
    router = Router()
    worker = router.join(0, **EMBEDDER, max_batch_size=2)
    large = start(router, MANY)
    held = await arriving(worker)
    small = start(router, MANY[:8])
    while router.pipeline.queued("e") < 5:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    answer(worker, held)
    await finish(small, worker)
    assert not large.done()
    await finish(large, worker)


@pytest.mark.parametrize("loss", Loss)
@in_loop
async def test_only_the_unanswered_parts_of_a_lost_worker_go_to_the_last_one_left(loss):
    router = Router()
    first = router.join(0, **EMBEDDER)
    call = start(router, MANY)
    [done, *_] = await arriving(first)
    answer(first, [done])
    second = router.join(1, **EMBEDDER)
    await router.lose(first, loss)
    found, numbers = await finish(call, second)
    assert found == lengths(MANY)
    assert numbers == [0] * len(done.lengths) + [1] * (len(MANY) - len(done.lengths))


@in_loop
async def test_a_worker_that_hands_over_keeps_no_part():
    router = Router()
    first = router.join(0, **EMBEDDER)
    call = start(router)
    [part] = await arriving(first)
    second = router.join(1, **EMBEDDER)
    router.fleet.left(first)
    first.read(pb.Update(hand_over=True))
    assert await finish(call, second) == ([3], [1])
    assert [abort.key for abort in first._outbox.abort] == [part.key]


@in_loop
async def test_one_answer_never_mixes_the_vectors_of_two_versions_of_a_model():
    router = Router()
    old = router.join(0, "old", **EMBEDDER)
    call = start(router, MANY)
    answer(old, await arriving(old))
    new = router.join(1, "new", **EMBEDDER)
    await router.lose(old)
    assert await finish(call, new) == (lengths(MANY), [1] * len(MANY))


@in_loop
async def test_texts_that_crash_three_workers_fail_and_are_then_refused():
    router = Router()
    call = start(router, ["poison"])
    for number in range(3):
        await arriving(worker := router.join(number, **EMBEDDER))
        await router.lose(worker)
    with pytest.raises(UnavailableError, match="3 workers in a row"):
        await call
    worker = router.join(3, **EMBEDDER)
    with pytest.raises(InvalidArgumentError, match="workers crashed one after another"):
        await start(router, ["poison"])
    assert await finish(start(router), worker) == ([3], [3])


@in_loop
async def test_a_request_whose_only_worker_is_lost_for_good_says_so():
    router = Router(worker_wait=0)
    worker = router.join(0, **EMBEDDER)
    call = start(router)
    await arriving(worker)
    await router.lose(worker)
    with pytest.raises(UnavailableError, match="its worker was lost, and no worker"):
        await call


@pytest.mark.parametrize("ending", ["cancel", "shut down", "error", "short answer"])
@in_loop
async def test_a_request_that_ends_early_leaves_no_part_on_a_worker_or_in_line(ending):
    router = Router()
    worker = router.join(0, **EMBEDDER, max_batch_size=4)
    call = start(router, MANY)
    first, second = await arriving(worker)
    if ending == "cancel":
        call.cancel()
    elif ending == "shut down":
        router.pipeline.end_all()
    else:
        event = {"error": "it broke"} if ending == "error" else {"pooled": b"1234", "finish_reason": 1}
        worker.read(pb.Update(events=[pb.Event(key=first.key, **event)]))
    with pytest.raises({"cancel": asyncio.CancelledError, "shut down": UnavailableError}.get(ending, InternalError)):
        await call
    await settle()
    assert second.key in [abort.key for abort in worker._outbox.abort]
    assert (worker.own, worker.bulk, router.pipeline.queued("e"), router.pipeline.ledger.choices) == ({}, 0, 0, 0)


@in_loop
async def test_a_key_pays_for_its_tokens_and_is_held_to_its_choices(tmp_path):
    (tmp_path / "keys").write_text("a-key name=a tokens_per_minute=100\nb-key name=b max_choices=1 min_priority=3")
    router = Router(api_keys_file=str(tmp_path / "keys"))
    worker = router.join(0, **EMBEDDER)
    await finish(start(router, ["x" * 500], "a-key"), worker)
    with pytest.raises(ResourceExhaustedError, match="100 tokens per minute"):
        await start(router, key="a-key")
    call = start(router, key="b-key")
    [part] = await arriving(worker)
    assert (part.tenant, part.priority) == ("b", 3)
    with pytest.raises(ResourceExhaustedError, match="1 of its 1 choices"):
        await start(router, key="b-key")
    call.cancel()


@in_loop
async def test_a_full_queue_refuses_further_texts_with_a_time_to_retry():
    router = Router(max_queue=0)
    worker = router.join(0, **EMBEDDER, max_batch_size=2)
    call = start(router, MANY)
    await arriving(worker)
    with pytest.raises(ResourceExhaustedError, match="the queue is full") as refused:
        await start(router, MANY)
    assert refused.value.retry_after
    call.cancel()


@in_loop
async def test_a_request_that_names_no_model_goes_to_the_one_that_does_its_task():
    router = Router()
    writer, embedder, reranker = router.join(0), router.join(1, "e", **EMBEDDER), router.join(2, **RERANKER)
    calls = [start(router), start(router, query="q"), await router.ask()]
    assert [len(taken(embedder)), len(taken(reranker)), len(writer._outbox.submit)] == [1, 1, 1]
    assert (await router.pipeline.describe(Caller(), "", "")).card.name == "m"
    for call in calls:
        call.cancel()
    router.join(3, "e2", **EMBEDDER | {"name": "e2"})
    with pytest.raises(InvalidArgumentError, match=r"model is empty; it must be one of e, e2$"):
        await start(router)


@in_loop
async def test_the_wrong_task_is_refused_with_the_model_that_does_it():
    router = Router(model_alias=("text-embedding-*=e",))
    router.join(0, "e", **EMBEDDER)
    with pytest.raises(InvalidArgumentError, match=r"^no model here generates text: e embeds$"):
        await (await router.ask())
    router.join(1)
    with pytest.raises(InvalidArgumentError, match=r"^model e embeds, and cannot generate; use m$"):
        await (await router.ask(model="text-embedding-3-small"))
    with pytest.raises(InvalidArgumentError, match=r"^model m generates text, and cannot embed; use e$"):
        await start(router, model="m")
    with pytest.raises(InvalidArgumentError, match=r"^model e embeds, and cannot rerank; no model here reranks$"):
        await start(router, model="e", query="q")


@in_loop
async def test_until_all_expected_models_are_there_only_a_request_that_names_one_is_served():
    router = Router(expect_model=("e", "e2"))
    settling = asyncio.create_task(router.fleet._settle())
    worker = router.join(0, **EMBEDDER)
    unnamed = start(router)
    assert await finish(start(router, model="e"), worker) == ([3], [0])
    assert (unnamed.done(), router.fleet.settled) == (False, False)
    router.join(1, "e2", **EMBEDDER | {"name": "e2"})
    await settling
    with pytest.raises(InvalidArgumentError, match="must be one of e, e2"):
        await unnamed


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"texts": []}, "texts", "has 0 texts; it must have 1 to 2048"),
        ({"texts": ["a"] * 2049}, "texts", "has 2049 texts"),
        ({"dimensions": 0}, "dimensions", "is 0; it must be at least 1"),
        ({"dimensions": 3}, "dimensions", "is 3, but e has only 2"),
        ({"prompt_name": "query"}, "prompt_name", "is 'query', but e has no prompts"),
        ({"prompt_name": "query", "prompt": ""}, "prompt", "set only one"),
        ({"query": ""}, "query", "is empty"),
        ({"query": "q", "top_n": 0}, "top_n", "is 0"),
        ({"query": " " * (1 << 20), "texts": ["a"] * 33}, "texts", "beside a query of this length, at most 32"),
        ({"query": "q" * 590, "texts": ["a"] * 10_000}, "texts", "more than 4194304 tokens"),
    ],
)
@in_loop
async def test_a_bad_request_is_refused_by_its_field_before_any_worker_hears_of_it(fields, param, message):
    router = Router()
    workers = router.join(0, "e", **EMBEDDER), router.join(1, **RERANKER)
    with pytest.raises(InvalidArgumentError, match=message) as refused:
        await start(router, **fields)
    assert refused.value.param == param
    assert not any(map(taken, workers))


@pytest.mark.parametrize(("length", "count"), [(600, "601"), (5_000_000, "at least 8193")])
@in_loop
async def test_a_text_past_the_context_is_refused_by_its_place_unless_the_request_truncates(length, count):
    router = Router()
    worker, texts = router.join(0, **EMBEDDER), ["x" * 599, "x" * length]
    with pytest.raises(ContextLengthExceededError, match=rf"texts\[1\] has {count} tokens; .* truncate .* 600 tokens"):
        await start(router, texts)
    assert not taken(worker)
    assert (await finish(start(router, texts, truncate=True), worker))[0] == [600, 600]


ODD_TEXTS = st.lists(st.sampled_from(["<s>", "</s>", "\0", "\ufdd0", "\ud800", " ", "é", "x" * 400]), max_size=3).map(
    "".join
)
ODD_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([2**31, 1e300]) | ODD_TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("text"), inner),
    max_leaves=3,
)
FIELDS = sorted({*bodies.Embeddings.__struct_fields__, *bodies.Rerank.__struct_fields__, *bodies.UNSUPPORTED})


@pytest.mark.parametrize("kind", [bodies.Embeddings, bodies.Rerank])
@settings(max_examples=50)
@given(texts=st.lists(ODD_TEXTS, max_size=3), odd=st.dictionaries(st.sampled_from(FIELDS), ODD_VALUES, max_size=2))
def test_any_body_is_either_refused_or_reaches_a_worker_within_its_context(kind, texts, odd):
    async def send():
        router = Router()
        worker = router.join(0, **(EMBEDDER if kind is bodies.Embeddings else RERANKER))
        body = json.dumps({"input": texts, "documents": texts, "query": "q"} | odd).encode()
        request = parse(body, kind, bodies.UNSUPPORTED)[0].request()
        call = asyncio.create_task(router.pipeline.pool(request, Caller()))
        while not (call.done() or worker.own):  # noqa: ASYNC110
            await asyncio.sleep(0)
        if call.done():
            call.result()
        parts = await arriving(worker)
        assert all(0 < length <= 600 for part in parts for length in part.lengths)
        assert all(4 * sum(part.lengths) == len(part.token_ids) for part in parts)

    with contextlib.suppress(InvalidArgumentError, NotFoundError):
        asyncio.run(send())
