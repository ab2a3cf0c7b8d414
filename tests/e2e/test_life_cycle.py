"""Requests that are cancelled, late, slow or too many."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.engines import random_tokens
from tests.support.instruction_sets import needs_kernels
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, eventually, joined
from tokenloom.client import AsyncClient
from tokenloom.errors import DeadlineExceededError, ResourceExhaustedError, UnavailableError
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub


@pytest.fixture
def stub(served):
    eventually(served.idle)
    with grpc.insecure_channel(served.address) as channel:
        yield InferenceStub(channel)
    eventually(served.idle, 10)


@pytest.fixture
def worker_address(served):
    return served.client.list_models()[0].workers[0].address


def counted(server, outcome):
    return server.metric("tokenloom_router_requests_total", outcome=outcome)


@pytest.mark.parametrize("unary", [True, False], ids=["unary", "stream"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_cancelled_request_leaves_the_worker(served, stub, phase, unary):
    before, aborted = counted(served, "cancelled"), served.metric("tokenloom_worker_requests_total", outcome="aborted")
    generated = served.metric("tokenloom_worker_generation_tokens_total")
    blocker = stub.StreamGenerate(GenerateRequest(**ENDLESS, n=4, priority=-1)) if phase == "queued" else None
    eventually(lambda: served.metric("tokenloom_worker_requests_running") == (4 if blocker else 0))

    long_prompt = {"prompt_token_ids": random_tokens(60_000, unary), "max_tokens": 5000}
    call = (stub.Generate.future if unary else stub.StreamGenerate)(
        GenerateRequest(**long_prompt if phase == "prefill" else ENDLESS)
    )
    gauge = {
        "queued": "worker_requests_waiting",
        "prefill": "worker_requests_running",
        "decode": "router_requests_running",
    }
    eventually(lambda: served.metric(f"tokenloom_{gauge[phase]}") == 1)
    call.cancel()

    eventually(lambda: served.metric("tokenloom_worker_requests_total", outcome="aborted") == aborted + 1, 10)
    assert counted(served, "cancelled") == before + 1
    if blocker:
        eventually(lambda: served.metric("tokenloom_worker_requests_waiting") == 0, 10)
        blocker.cancel()
    if phase == "prefill":
        eventually(served.idle, 10)
        assert served.metric("tokenloom_worker_generation_tokens_total") == generated


@pytest.mark.parametrize("unary", [True, False], ids=["unary", "stream"])
def test_a_request_past_its_deadline_leaves_the_worker(served, stub, unary):
    before = counted(served, "deadline_exceeded")
    with pytest.raises(DeadlineExceededError):
        served.client.generate(**ENDLESS, timeout=0.5) if unary else list(served.client.stream(**ENDLESS, timeout=0.5))
    eventually(lambda: counted(served, "deadline_exceeded") == before + 1, 10)


def test_the_request_of_a_client_that_dies_leaves_the_worker(served, stub):
    code = f"from tokenloom.client import Client; Client({served.address!r}).generate(**{ENDLESS})"
    with subprocess.Popen([sys.executable, "-c", code]) as client:
        eventually(lambda: served.metric("tokenloom_worker_requests_running") == 1)
        client.kill()


def test_the_requests_of_a_router_that_dies_leave_the_worker(served, stub, worker_address):
    with Server("router", "--worker", worker_address) as router:
        stream = router.ready().client.stream(**ENDLESS)
        next(stream)
        # A router also sees the load that others put on its workers.
        eventually(lambda: served.client.list_models()[0].workers[0].running == 1)
        router.process.kill()
        eventually(served.idle, 10)


@needs_kernels
def test_requests_that_share_an_id_are_kept_apart(served, stub):
    def start(seed, length=300):
        return stub.StreamGenerate(
            GenerateRequest(prompt="Hi", seed=seed, max_tokens=length, ignore_eos=True, request_id="x")
        )

    expected = [joined(start(seed)) for seed in (1, 2)]
    doomed, first = start(3, 60_000), start(1)
    next(doomed)
    doomed.cancel()
    second = start(2)
    assert [joined(first), joined(second)] == expected


def test_a_more_urgent_request_overtakes_a_full_batch(served, stub):
    blocker = stub.StreamGenerate(GenerateRequest(**ENDLESS, n=4))
    eventually(lambda: served.metric("tokenloom_worker_requests_running") == 4)
    with pytest.raises(DeadlineExceededError):
        served.client.generate("Hi", max_tokens=1, priority=1, timeout=0.5)
    assert served.client.generate("Hi", max_tokens=1, priority=-1, timeout=10).usage.completion_tokens == 1
    blocker.cancel()


def test_a_request_that_fills_a_worker_many_times_over_holds_up_no_other_of_any_router(served, stub, worker_address):
    blocker = stub.StreamGenerate(GenerateRequest(**ENDLESS, n=64))
    next(blocker)
    with Server("router", "--worker", worker_address) as other:
        # A router's first request always gets a place, so the second shows that it knows of the large one.
        next(first := other.ready().client.stream(**ENDLESS, timeout=60))
        for router in (served, other):
            assert router.client.generate("Hi", max_tokens=3, ignore_eos=True, timeout=30).usage.completion_tokens == 3
        first.close()
    blocker.cancel()


def test_a_reader_that_stalls_holds_up_nobody_and_gets_all_or_an_error(served, stub, worker_address):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        Server("router", "--worker", worker_address, "--max-stream-backlog=50000") as router,
        grpc.insecure_channel(router.ready().address, small_window) as channel,
    ):
        short = InferenceStub(channel).StreamGenerate(GenerateRequest(**ENDLESS | {"max_tokens": 2000}, logprobs=20))
        long = InferenceStub(channel).StreamGenerate(GenerateRequest(**ENDLESS, logprobs=20))
        received = [next(short)], [next(long)]
        assert router.client.generate("Hi", max_tokens=200, ignore_eos=True).usage.completion_tokens == 200
        eventually(lambda: served.metric("tokenloom_worker_requests_running") == 0)

        assert len(joined([*received[0], *short])[1]) == 2000
        with pytest.raises(grpc.RpcError, match=r"RESOURCE_EXHAUSTED(.|\n)*behind its stream"):
            list(long)


def test_a_burst_past_the_queue_limit_is_refused_with_a_retry_hint(served, stub, worker_address):
    outcomes = Counter()

    async def ask(client):
        try:
            await client.generate(**ENDLESS)
        except ResourceExhaustedError as error:
            outcomes[error.retry_after] += 1

    async def burst(router):
        async with AsyncClient(router.address) as client:
            calls = asyncio.gather(*(ask(client) for _ in range(1000)))
            await asyncio.to_thread(eventually, lambda: outcomes.total() >= 986)
            await asyncio.to_thread(eventually, lambda: router.metric("tokenloom_router_requests_running") == 4)
            assert router.metric("tokenloom_router_requests_queued") == 10
            calls.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await calls

    with Server("router", "--worker", worker_address, "--max-queue=10") as router:
        asyncio.run(burst(router.ready()))
        assert outcomes == {1.0: 986}
        eventually(router.idle)
        assert router.client.generate("Hi", max_tokens=1, n=100).usage.completion_tokens == 100


def test_without_a_worker_a_pinging_client_gets_unavailable_after_the_wait():
    pings = [
        ("grpc.keepalive_time_ms", 600),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    with Server("router", f"--worker=127.0.0.1:{free_ports(1)[0]}", "--worker-wait=5") as router:
        eventually(lambda: router.health("liveness"))
        assert (router.health(), router.health("readiness"), router.client.list_models()) == (False, False, [])
        with grpc.insecure_channel(router.address, pings) as channel, pytest.raises(grpc.RpcError) as caught:
            InferenceStub(channel).Generate(GenerateRequest(prompt="Hi"))
        assert (caught.value.code().name, caught.value.details()) == (
            "UNAVAILABLE",
            "no worker for this model was ready within 5 s",
        )


def test_on_sigterm_a_router_goes_unready_finishes_what_it_can_and_exits(served, stub, worker_address):
    with Server("router", "--worker", worker_address, "--drain-timeout=6") as router:
        short, endless = router.ready().client.stream(**ENDLESS | {"max_tokens": 1000}), router.client.stream(**ENDLESS)
        received = [next(short)]
        next(endless)
        router.process.send_signal(signal.SIGTERM)
        eventually(lambda: router.health() is False, 5)
        assert router.health("liveness")
        with pytest.raises(UnavailableError, match="shutting down"):
            router.client.generate("Hi")
        assert len(joined([*received, *short])[1]) == 1000
        with pytest.raises(UnavailableError, match="shut down before this request finished"):
            list(endless)
        assert router.process.wait(20) == 0


def test_a_request_that_waits_for_a_worker_is_told_when_the_router_shuts_down():
    with Server("router", f"--worker=127.0.0.1:{free_ports(1)[0]}") as router, ThreadPoolExecutor() as pool:
        eventually(lambda: router.health("liveness"))
        answer = pool.submit(router.client.generate, "Hi")
        eventually(lambda: router.metric("tokenloom_router_requests_queued"))
        router.process.send_signal(signal.SIGINT)
        with pytest.raises(UnavailableError, match="shut down before this request finished"):
            answer.result()


def test_an_idle_worker_sleeps(served, stub):
    worker = served.child("worker")
    served.client.generate("Hi", max_tokens=5)
    time.sleep(0.2)
    before = sum(worker.cpu_times()[:2])
    time.sleep(2)
    assert sum(worker.cpu_times()[:2]) - before < 0.1  # one spinning thread would use 2
