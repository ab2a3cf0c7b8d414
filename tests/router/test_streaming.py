"""The short ways from a worker's token to a client's socket."""

import asyncio
import gc
import json
import subprocess
import sys
import weakref

import grpc
import pytest
from prometheus_client import CollectorRegistry, Histogram

from tests.support.offline_router import Router, in_loop, settle
from tokenloom.protocol.request import Caller, ChoiceDelta, Request
from tokenloom.protocol.tokens import FinishReason
from tokenloom.serving.latency import latency_histograms
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.frontends.grpc.stream_writer import StreamWriter
from tokenloom_router.frontends.openai.text_chunks import TextChunks
from tokenloom_router.pipeline.generation import Outlet
from tokenloom_router.pipeline.pacer import Pacer


@in_loop
async def test_tokens_keep_their_order_between_an_outlet_and_the_reader_that_takes_over_when_it_is_full():
    router, got, room = Router(), [], [True]
    worker = router.join(0)

    async def read():
        outlet = Outlet(lambda: room[0], lambda news: got.append(("outlet", *news[0].token_ids)))
        async with router.pipeline.generate(Request(prompt_token_ids=[20], max_tokens=5), Caller()) as answer:
            while not (delta := await answer.next_delta(outlet)).usage:
                got.append(("reader", *delta.choices[0].token_ids))
            got.append(("last", *delta.choices[0].token_ids))

    reader = asyncio.create_task(read())
    for token, room[0] in zip(range(11, 16), (True, True, False, True, True), strict=True):
        await settle()
        finish = FinishReason.LENGTH if token == 15 else None
        worker.read(pb.Update(events=[pb.Event(key=0, token_ids=[token], finish_reason=finish)]))
        await settle()
    await reader
    assert got == [("reader", 11), ("outlet", 12), ("reader", 13), ("outlet", 14), ("last", 15)]


@pytest.mark.parametrize("finish", [FinishReason.LENGTH, None], ids=["finished", "abandoned"])
@in_loop
async def test_a_request_that_has_ended_is_freed_without_the_garbage_collector(finish, request):
    router = Router()
    worker = router.join(0)

    async def read():
        async with router.pipeline.generate(Request(prompt_token_ids=[20], max_tokens=2), Caller()) as answer:
            await answer.next_delta()
            return weakref.ref(answer)

    gc.disable()
    request.addfinalizer(gc.enable)
    reader = asyncio.create_task(read())
    await settle()
    worker.read(pb.Update(events=[pb.Event(key=0, token_ids=[11, 12] if finish else [11], finish_reason=finish)]))
    answer = await reader
    await settle()
    assert answer() is None


@in_loop
async def test_the_pacer_gives_every_turn_in_order_and_lets_the_loop_run_between_them():
    pacer, order = Pacer(), []
    for number in range(500):
        pacer.ask(lambda number=number: order.append(number))
    passes = []
    while len(order) < 500:
        passes.append(len(order))
        await asyncio.sleep(0)
    assert order == [*range(500)]
    assert 0 < passes[0] < passes[1] < 500


class Context:
    """Like gRPC's, whose writes wait for the test."""

    def __init__(self):
        self.pending, self.finished = [], []

    async def write(self, message):
        self.pending.append(sent := asyncio.get_running_loop().create_future())
        await sent
        self.finished.append(message)


@in_loop
async def test_a_grpc_stream_has_one_write_at_a_time_and_each_runs_to_its_end():
    writer = StreamWriter(context := Context())
    writer.start("a")
    second = asyncio.create_task(writer.write("b"))
    await settle()
    assert (writer.has_room(), len(context.pending)) == (False, 1)
    for _ in range(2):
        context.pending.pop().set_result(None)
        await settle()
    await second
    assert writer.has_room()
    writer.start("c")
    writer.close()
    context.pending.pop().set_result(None)
    await settle()
    assert context.finished == ["a", "b", "c"]


@in_loop
async def test_a_grpc_write_that_fails_ends_the_call_as_cancelled():
    writer = StreamWriter(context := Context())
    writer.start("a")
    context.pending.pop().set_exception(grpc.aio.InternalError())
    assert not writer.has_room()
    with pytest.raises(asyncio.CancelledError):
        await writer.write("b")


# In a process of its own, since gRPC has one poller for all the loops that it has seen.
BUSY_THEN_IDLE = """
import asyncio, os, threading, grpc
from tokenloom_router import event_loop
event_loop._MANY = 1

def batching():
    return any(os.sched_getscheduler(each.native_id) == os.SCHED_BATCH for each in threading.enumerate())

async def main():
    poller_stays = grpc.aio.server()
    while not batching():
        await (server := grpc.aio.server()).start()
        await server.stop(None)
    while batching():
        await asyncio.sleep(0.01)

event_loop.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the policy")
def test_the_event_loop_finds_grpcs_poller_and_holds_it_back_only_while_completions_are_many():
    subprocess.run([sys.executable, "-c", BUSY_THEN_IDLE], check=True, timeout=120)


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_chunk_from_the_template_is_the_one_that_json_would_give(with_ids):
    def events_of(delta):
        ids = {"token_ids": delta.token_ids} if with_ids else {}
        return [{"model": '"%b"', "index": delta.index, "text": delta.text, **ids, "end": bool(delta.finish_reason)}]

    chunks, texts = TextChunks(events_of), ["a", "", '"\\\n\x00', "é😀", "%b"]
    deltas = [ChoiceDelta(index, text, [7, len(text)], (), None) for text in texts for index in (0, 1)]
    for delta in (*deltas, ChoiceDelta(0, "z", [1], (), FinishReason.STOP)):
        assert [json.loads(chunks.encode(delta).removeprefix(b"data: "))] == events_of(delta)


def test_the_times_between_tokens_make_the_histogram_that_the_library_makes():
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    gaps, name = latency_histograms("x", ours)[1].labels("m"), "x_inter_token_latency_seconds"

    def samples(registry):
        found = (each for family in registry.collect() if family.name == name for each in family.samples)
        return {(each.name, each.labels.get("le")): each.value for each in found if not each.name.endswith("created")}

    bounds = [float(bound) for _, bound in samples(ours) if bound]
    library = Histogram(name, "", ["model"], registry=theirs, buckets=bounds).labels("m")
    for seconds, tokens in ((0, 1), (0.01, 1), (0.02, 4), (0.3, 2), (60, 1)):
        gaps.observe(seconds, tokens)
        for _ in range(tokens):
            library.observe(seconds / tokens)
    assert samples(ours) == pytest.approx(samples(theirs))
