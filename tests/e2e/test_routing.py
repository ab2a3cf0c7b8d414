"""Finding workers, choosing among them, and the order of the queue. The workers hold no model."""

import contextlib
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.fleets import fleet, requests_seen, running, stand_in
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, eventually, joined
from tests.support.stand_in_worker import answer
from tokenloom.client import Client
from tokenloom.errors import DeadlineExceededError, ResourceExhaustedError
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub

# `tokenloom`, where the name `pods` has the addresses in the file $PODS.
RESOLVING = """
import os, pathlib, socket
from tokenloom.cli.main import main
resolve = socket.getaddrinfo
def patched(host, port, **options):
    hosts = pathlib.Path(os.environ["PODS"]).read_text().split() if host == "pods" else [host]
    if not hosts:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [entry for each in hosts for entry in resolve(each, port, **options)]
socket.getaddrinfo = patched
main()
"""


def queued(router):
    return router.metric("tokenloom_router_requests_queued")


def test_a_name_is_followed_as_pods_come_and_go_and_calls_on_one_connection_reach_them_all(tmp_path):
    [port], hosts = free_ports(1), [f"127.0.0.{number}" for number in (2, 3, 4)]

    def publish(*listed):
        (tmp_path / "new").write_text(" ".join(listed))
        (tmp_path / "new").replace(tmp_path / "pods")

    publish()
    flags = (f"--worker=dns:///pods:{port}", "--dns-interval=0.1")
    with contextlib.ExitStack() as stack:
        pods = [stack.enter_context(stand_in(host=host, port=port)) for host in hosts]
        resolving = {"program": (sys.executable, "-c", RESOLVING), "env": {"PODS": str(tmp_path / "pods")}}
        router = stack.enter_context(Server("router", *flags, **resolving))
        eventually(lambda: router.health("accepting") and "cannot resolve pods" in router.log)
        assert router.health() is False

        streams = []
        for count in (1, 2, 3):
            publish(*hosts[:count])
            streams.append(router.ready(count).client.stream(**ENDLESS))
            next(streams[-1])
        assert [running(pod.ready()) for pod in pods] == [1, 1, 1]

        publish()  # a resolver that fails takes no sound worker away
        time.sleep(0.5)
        assert router.metric("tokenloom_router_workers_ready") == 3
        publish(hosts[2])
        router.ready(1).client.generate("Hi", max_tokens=1)
        assert [pod.metric("tokenloom_worker_requests_total") for pod in pods] == [0, 0, 1]
        assert [running(pod) for pod in pods] == [1, 1, 1]
        for stream in streams:
            stream.close()
        eventually(lambda: router.metric("tokenloom_router_workers_lost_total", reason="drained") == 2)
        assert router.metric("tokenloom_router_failovers_total") == 0


def test_other_and_later_routers_find_a_prefix_where_load_once_put_it():
    with fleet(*(stand_in() for _ in range(3))) as (router, *workers):
        addresses = [worker.address for worker in reversed(workers)]
        with Server("router", "--worker", *addresses) as peer:
            peer.ready(3)
            blockers = [router.client.stream(**ENDLESS) for _ in range(2)]
            for blocker in blockers:
                next(blocker)
            prefixes = [[token] * 512 for token in range(20, 28)]
            for prefix in prefixes:
                router.client.generate(prompt_token_ids=prefix, max_tokens=1)
            for blocker in blockers:
                blocker.close()
            assert requests_seen(*workers) == [1, 1, 8]

            router.process.kill()
            with Server("router", "--worker", *addresses) as later:
                for other in (peer, later.ready(3)):
                    for prefix in prefixes:
                        other.client.generate(prompt_token_ids=[*prefix, 9], max_tokens=1)
                    assert other.metric("tokenloom_router_routing_decisions_total", reason="prefix") == 8
            assert requests_seen(*workers) == [1, 1, 24]


def test_a_new_worker_takes_over_the_backlog():
    [port] = free_ports(1)
    with (
        stand_in("--max-batch-size=4") as first,
        Server("router", "--worker", first.address, f"127.0.0.1:{port}") as router,
        grpc.insecure_channel(router.ready().address) as channel,
    ):
        calls = [InferenceStub(channel).StreamGenerate(GenerateRequest(**ENDLESS)) for _ in range(20)]
        eventually(lambda: router.metric("tokenloom_router_model_requests_queued", model="m") == 16)
        with stand_in(port=port):
            eventually(lambda: router.metric("tokenloom_router_model_requests_running", model="m") == len(calls) - 1)


@contextlib.contextmanager
def blocked(router, key=None):
    """Fills a worker with a batch of one. Gives `ask`, which queues a request, and the labels in order of answer."""
    order, futures = [], []

    def ask(label, key=key, **fields):
        def call():
            with Client(router.address, api_key=key) as client:
                client.generate("Hi", max_tokens=10, **fields)
            order.append(label)

        before = queued(router)
        futures.append(pool.submit(call))
        eventually(lambda: queued(router) == before + 1, 10)

    with ThreadPoolExecutor(32) as pool, Client(router.address, api_key=key) as client:
        blocker = client.stream(**ENDLESS)
        next(blocker)
        second = pool.submit(client.generate, "Hi", max_tokens=1)
        eventually(lambda: queued(router) == 1)
        try:
            yield ask, order
        finally:
            blocker.close()
            second.result()
    for future in futures:
        future.result()


def test_the_queue_goes_by_priority_then_deadline_and_an_expired_request_never_reaches_a_worker():
    with fleet(stand_in("--max-batch-size=1")) as (router, worker):
        with blocked(router) as (ask, order):
            with pytest.raises(DeadlineExceededError):
                router.client.generate("Hi", timeout=0.3)
            eventually(lambda: queued(router) == 1)
            ask("lazy", priority=1)
            ask("no deadline")
            ask("late", timeout=25)
            ask("soon", timeout=15)
        assert order == ["soon", "late", "no deadline", "lazy"]
        assert requests_seen(worker) == [6]


def test_keys_take_turns_and_one_that_floods_neither_shuts_out_nor_overtakes_another(tmp_path):
    (tmp_path / "keys").write_text("flood\nlight\nvip min_priority=-1")
    flags = ["--api-keys-file", tmp_path / "keys", "--max-queue=9"]
    with fleet(stand_in("--max-batch-size=1"), flags=flags) as (router, _):
        with blocked(router, "flood") as (ask, order):
            for _ in range(8):
                ask("flood", priority=-100)
            with Client(router.address, api_key="flood") as client, pytest.raises(ResourceExhaustedError):
                client.generate("Hi", priority=-100)
            for _ in range(3):
                ask("light", "light")
            with Client(router.address, api_key="vip") as client:
                assert client.generate("Hi", max_tokens=1, priority=-1, timeout=10).choices
        assert order[:6].count("light") == 3
        assert order[-5:] == ["flood"] * 5


def test_a_flood_of_one_model_leaves_another_its_queue():
    workers = stand_in("--max-batch-size=1"), stand_in("--served-model-name=other", weights="other")
    with fleet(*workers, flags=["--max-queue=0"]) as (router, *_):
        next(flood := router.client.stream(**ENDLESS, model="m", n=100))
        with pytest.raises(ResourceExhaustedError):
            router.client.generate("Hi", model="m")
        response = router.client.generate(prompt_token_ids=[20], model="other", seed=0, max_tokens=3)
        assert joined([response])[1] == answer("other", [20], 3)
        flood.close()


def test_a_burst_that_fits_the_queue_is_served_however_long_the_router_takes_to_get_to_it():
    code = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(6.5)); "
    busy = (sys.executable, "-c", code + "from tokenloom.cli.main import main; main()")
    with fleet(stand_in(), program=busy) as (router, _), grpc.insecure_channel(router.address) as channel:
        stub, request = InferenceStub(channel), GenerateRequest(prompt="Hi", max_tokens=1)
        stub.Generate(request)
        router.process.send_signal(signal.SIGUSR1)
        calls = [stub.Generate.future(request) for _ in range(500)]
        assert {call.code().name for call in calls} == {"OK"}


def test_clients_that_never_read_hold_up_no_other_stream_and_lose_their_place_in_the_end():
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        fleet(stand_in(step=0.001), flags=["--reader-timeout=1"]) as (router, _),
        grpc.insecure_channel(router.address, small_window) as channel,
    ):
        request = GenerateRequest(prompt="Hi", max_tokens=1000)
        stalled = [InferenceStub(channel).StreamGenerate(request) for _ in range(20)]
        assert len(joined(router.client.stream("Hi", max_tokens=1000, timeout=30))[1]) == 1000
        eventually(lambda: router.metric("tokenloom_router_requests_total", outcome="resource_exhausted") == 20)
        assert router.idle()
        with pytest.raises(grpc.RpcError, match="did not read its answer for 1 s"):
            list(stalled[0])


def test_an_aged_connection_is_replaced_without_cutting_its_stream():
    with fleet(stand_in(), flags=["--max-connection-age=0.3"]) as (router, _):

        def peers():
            return {
                each.raddr for each in router.process.net_connections() if each.raddr and each.laddr.port == router.port
            }

        stream = router.client.stream("Hi", max_tokens=400)
        responses, before = [next(stream)], peers()
        eventually(lambda: router.client.generate("Hi", max_tokens=1) and peers() - before, 10)
        assert len(joined([*responses, *stream])[1]) == 400
