"""A router of several processes acts as one. The workers hold no model."""

import contextlib
import signal
import sys

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.fleets import fleet, stand_in
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, error_line, eventually, gone, joined, run_command
from tests.support.stand_in_worker import CRASH, answer
from tokenloom.kserve.v2.kserve_pb2 import ModelStatisticsRequest
from tokenloom.kserve.v2.kserve_pb2_grpc import GRPCInferenceServiceStub
from tokenloom.v1.inference_pb2 import GenerateRequest, ListModelsRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub

KEYS = "open name=open metrics=all\nnarrow name=narrow max_choices=3\npoor name=poor tokens_per_minute=100"


def key(name):
    return [("authorization", f"Bearer {name}")]


def peers_of(process, port):
    return {each.raddr for each in process.net_connections() if each.laddr.port == port and each.raddr}


@contextlib.contextmanager
def channels(router, leader=None):
    """One to each process, the leader's first. The kernel picks, so it connects until it has them all."""
    leader = leader or router.process
    processes, found = [leader, *leader.children()], {}
    with contextlib.ExitStack() as stack:

        def connect():
            before = [peers_of(each, router.port) for each in processes]
            channel = stack.enter_context(
                grpc.insecure_channel(router.address, [("grpc.use_local_subchannel_pool", 1)])
            )
            HealthStub(channel).Check(HealthCheckRequest())
            for process, known in zip(processes, before, strict=True):
                if peers_of(process, router.port) - known:
                    found.setdefault(process, channel)
            return len(found) == len(processes)

        eventually(connect)
        eventually(lambda: all(map(serving, found.values())))
        yield [found[each] for each in processes]


def serving(channel):
    return HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def generate(channel, name="open", **fields):
    request = GenerateRequest(**{"prompt_token_ids": [20], "max_tokens": 5, "seed": 0} | fields)
    return InferenceStub(channel).Generate(request, metadata=key(name))


def begin(channel, name="open", **fields):
    stream = InferenceStub(channel).StreamGenerate(GenerateRequest(**fields or ENDLESS), metadata=key(name))
    stream.first = next(stream)
    return stream


def refusal(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **fields)
    return f"{raised.value.code().name}: {raised.value.details()}"


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    flags = ["--processes=3", f"--api-keys-file={keys}", "--max-queue=2", "--worker-metrics"]
    with fleet(stand_in("--max-batch-size=4"), flags=flags) as (router, worker), channels(router) as each:
        assert len(each) == 3
        yield router, worker, each


@pytest.fixture
def idle(three):
    eventually(three[0].idle)
    return three


def test_every_process_answers_and_reports_the_work_of_all(idle):
    router, _, each = idle

    def counts():
        names = "requests_total", "key_requests_total", "time_to_first_token_seconds_count", "generation_tokens_total"
        asked = {"metadata": key("open")}
        return [
            *(router.metric(f"tokenloom_router_{name}", "open") for name in names),
            router.metric("tokenloom_worker_generation_tokens_total"),
            InferenceStub(each[1]).ListModels(ListModelsRequest(), **asked).models[0].workers[0].generated_tokens,
            GRPCInferenceServiceStub(each[2])
            .ModelStatistics(ModelStatisticsRequest(), **asked)
            .model_stats[0]
            .inference_count,
        ]

    before = counts()
    assert [joined([generate(channel)])[1] for channel in each] == [answer("m", [20], 5)] * 3
    for _ in range(8):  # each scrape is a new connection, to any process
        assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 3, 3, 15, 15, 15, 3]
    gauges = [
        router.metric(f"tokenloom_router_{name}") for name in ("workers_ready", "workers_known", "batch_capacity")
    ]
    assert gauges == [1, 1, 4]
    assert not router.metric("tokenloom_router_key_requests_total")
    assert {each.labels["process"] for each in router.samples() if "process" in each.labels} == {"0", "1", "2"}


def test_a_keys_choices_are_counted_over_all_processes(idle):
    router, _, each = idle
    streams = [begin(channel, "narrow") for channel in each]
    assert router.metric("tokenloom_router_requests_running") == 3
    for channel in each:
        assert "RESOURCE_EXHAUSTED: this API key has 3 of its 3 choices" in refusal(generate, channel, "narrow")
    streams.pop().cancel()
    eventually(lambda: router.metric("tokenloom_router_requests_running") == 2)
    generate(each[1], "narrow")
    for stream in streams:
        stream.cancel()


def test_the_tokens_of_an_answer_in_one_process_count_against_its_key_in_the_others(idle):
    _, _, each = idle
    generate(each[1], "poor", max_tokens=200)
    for channel in each:
        assert "has used its 100 tokens per minute" in refusal(generate, channel, "poor")


def test_the_processes_share_one_queue(idle):
    _, _, each = idle
    streams = [begin(channel, **ENDLESS, n=2) for channel in each[1:]]
    waiting = InferenceStub(each[0]).StreamGenerate(GenerateRequest(**ENDLESS, n=2), metadata=key("open"))
    eventually(lambda: sum(idle[0].metric(f"tokenloom_router_requests_{x}") for x in ("queued", "running")) == 3)
    for channel in each:
        assert "the queue is full (6 of 6 choices" in refusal(generate, channel)
    for stream in (*streams, waiting):
        stream.cancel()


def test_requests_that_are_cancelled_at_any_moment_leave_no_place_taken(idle):
    _, _, each = idle
    for number in range(150):
        with contextlib.suppress(grpc.RpcError):
            InferenceStub(each[1]).Generate(GenerateRequest(**ENDLESS), metadata=key("narrow"), timeout=number / 50_000)

    def all_fit():
        with contextlib.suppress(grpc.RpcError):  # the last of them may still be on their way
            return generate(each[1], "narrow", n=3)

    assert len(eventually(all_fit).choices) == 3


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_another_router_cannot_share_its_ports(three, flag):
    router, worker, _ = three
    ports = dict(zip(("--port", "--http-port"), free_ports(2), strict=True))
    ports[flag] = router.port if flag == "--port" else router.http_port
    result = run_command("router", "--worker", worker.address, "--processes=2", *(f"{a}={b}" for a, b in ports.items()))
    assert f"Address already in use; choose another {flag}" in error_line(result)


@pytest.mark.parametrize("flags", [[], ["--drain-delay=0.1"]], ids=["refusing", "closing"])
def test_sigterm_drains_every_process_and_the_idle_ones_stay_for_the_last_stream(three, flags):
    with Server("router", "--worker", three[1].address, "--processes=2", *flags) as router:
        [follower] = router.ready().process.children()
        with channels(router) as (first, second):
            generate(first)
            stream, endless = begin(second, prompt_token_ids=[20], max_tokens=200, seed=0), begin(second)
            router.process.send_signal(signal.SIGTERM)
            if flags:
                eventually(lambda: all(router.health() is None for _ in range(8)))
            else:
                eventually(lambda: not serving(first) and not serving(second))
                assert all("shutting down" in refusal(generate, each) for each in (first, second))
            assert joined([stream.first, *stream])[1] == answer("m", [20], 200)
            assert [router.metric("tokenloom_router_requests_total", outcome="ok") for _ in range(8)] == [2] * 8
            endless.cancel()
            assert router.process.wait(60) == 0
            assert gone(follower)


@pytest.mark.parametrize(
    ("victim", "sign", "status", "message"),
    [
        ("leader", signal.SIGINT, 0, ""),
        ("leader", signal.SIGKILL, -signal.SIGKILL, ""),
        ("follower", signal.SIGKILL, 1, "was killed by SIGKILL"),
        ("follower", signal.SIGSTOP, 1, "was frozen for 3 s"),
    ],
)
def test_the_loss_of_one_process_ends_them_all_and_their_streams(three, victim, sign, status, message):
    hasty = "from tokenloom_router.processes import peers; peers.PATIENCE = 3; " * (sign == signal.SIGSTOP)
    program = (sys.executable, "-c", f"{hasty}from tokenloom.cli.main import main; main()")
    with Server("router", "--worker", three[1].address, "--processes=2", program=program) as router:
        [follower] = router.ready().process.children()
        with channels(router) as each:
            streams = [begin(channel) for channel in each]
            (router.process if victim == "leader" else follower).send_signal(sign)
            assert all(refusal(list, stream).startswith("UNAVAILABLE") for stream in streams)
        assert router.process.wait(60) == status
        eventually(lambda: gone(follower))
        assert (f"its process {follower.pid} {message}" in router.log) == bool(message)
        assert "Traceback" not in router.log


def test_a_request_that_has_killed_a_worker_is_known_to_every_process():
    flags = ["--processes=3", "--worker-wait=0.5"]
    with fleet(stand_in(), stand_in(), flags=flags) as (router, *workers), channels(router) as each:
        for channel in reversed(each):
            assert "does not get the last one" in refusal(generate, channel, prompt_token_ids=[CRASH])
        assert sorted(worker.process.poll() or 0 for worker in workers) == [0, 9]
        assert router.metric("tokenloom_router_workers_lost_total") == 1
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.process.kill()
        eventually(lambda: not any(map(serving, each)))


def test_serve_replaces_a_router_that_has_lost_a_process(tiny):
    with Server("serve", tiny, "--device=cpu", "--processes=2", "--api-key=open") as server:
        [follower] = (first := server.ready().child("router")).children()
        follower.kill()
        eventually(lambda: gone(first) and "starting the router again" in server.log)
        with channels(server.ready(), server.child("router")) as each:
            assert [generate(channel, ignore_eos=True).usage.completion_tokens for channel in each] == [5, 5]
            assert all(refusal(generate, channel, "wrong").startswith("UNAUTHENTICATED") for channel in each)
