"""Workers that freeze, crash in numbers or are replaced, and routers that leave. The workers hold no model."""

import itertools
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import pytest

from tests.support.fleets import fleet, running, stand_in
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, eventually, joined
from tests.support.stand_in_worker import CRASH, answer
from tokenloom.client import Client
from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError
from tokenloom.worker.v1 import worker_pb2, worker_pb2_grpc


def begin(router, count, token=20):
    """Starts a stream. Returns a function that reads all of its tokens."""
    stream = router.client.stream(prompt_token_ids=[token], seed=0, max_tokens=count, timeout=60)
    first = next(stream)
    return lambda: joined([first, *stream])[1]


def lost(router, reason):
    return router.metric("tokenloom_router_workers_lost_total", reason=reason)


def test_a_frozen_worker_is_left_and_when_it_wakes_it_drops_its_old_requests_and_serves_again():
    with fleet(stand_in(), stand_in(), flags=["--worker-timeout=1"]) as (router, first, _):
        finish = begin(router, 300)
        first.process.suspend()
        assert finish() == answer("m", [20], 300)
        assert (lost(router, "silent"), router.metric("tokenloom_router_failover_pause_seconds_count")) == (1, 1)
        first.process.resume()
        router.ready(2)
        eventually(lambda: first.metric("tokenloom_worker_requests_total", outcome="aborted") == 1)


def test_neither_a_long_step_nor_a_pause_of_the_router_counts_as_silence():
    with fleet(stand_in(step=3), flags=["--worker-timeout=1"]) as (router, only), ThreadPoolExecutor() as pool:
        slow = pool.submit(router.client.generate, "Hi", max_tokens=1)
        eventually(lambda: running(only))
        router.process.suspend()
        time.sleep(1.5)
        router.process.resume()
        assert slow.result().choices
        assert router.metric("tokenloom_router_workers_lost_total") == 0


def test_a_worker_drops_the_requests_of_a_router_that_falls_silent():
    submit = worker_pb2.Submit(prompt=[20], sampling={"max_tokens": 60_000}, choices=[{}])

    def commands():
        yield worker_pb2.Commands(submit=[submit], patience=1)
        time.sleep(30)

    with stand_in() as worker, grpc.insecure_channel(worker.ready().address) as channel:
        assert any(
            update.events for update in list(worker_pb2_grpc.WorkerStub(channel).Session(commands(), timeout=20))
        )
        eventually(worker.idle, 10)


def test_workers_that_are_lost_together_count_as_one_crash():
    with fleet(*(stand_in() for _ in range(4)), flags=["--worker-timeout=2", "--worker-wait=1"]) as (router, *workers):
        finish = begin(router, 200)
        for worker in workers[1:3]:
            worker.process.suspend()
        workers[0].process.kill()
        assert finish() == answer("m", [20], 200)


def test_with_no_other_worker_a_stream_waits_for_one_and_no_number_of_restarts_fails_it():
    with fleet(stand_in(step=0.02)) as (router, first):
        stream = router.client.stream(prompt_token_ids=[20], seed=0, max_tokens=60_000)
        responses = [next(stream)]
        first.process.kill()
        first.process.wait()
        for _ in range(3):
            with stand_in(port=first.port) as later:
                eventually(lambda: later.health() and later.metric("tokenloom_worker_generation_tokens_total") > 30)
        with stand_in(port=first.port):
            while router.metric("tokenloom_router_failover_pause_seconds_count") < 4:
                responses.append(next(stream))
        tokens = joined(responses)[1]
        assert tokens == answer("m", [20], len(tokens))


def test_a_request_that_kills_workers_fails_alone_and_its_retry_kills_no_more():
    with fleet(*(stand_in() for _ in range(5))) as (router, *workers):
        others = {token: begin(router, 400, token) for token in range(20, 40)}
        with pytest.raises(UnavailableError, match="3 workers in a row were lost"):
            router.client.generate(prompt_token_ids=[CRASH])
        with pytest.raises(InvalidArgumentError, match="workers crashed one after another on a request like this"):
            router.client.generate(prompt_token_ids=[CRASH])
        assert all(finish() == answer("m", [token], 400) for token, finish in others.items())
        assert sum(worker.process.poll() is None for worker in workers) == 2
        assert router.metric("tokenloom_router_failovers_failed_total", reason="poison") == 1


def test_a_request_that_has_killed_a_worker_does_not_get_the_last_and_neither_does_its_retry():
    with fleet(stand_in(), stand_in(), flags=["--worker-wait=1"]) as (router, *workers):
        for _ in range(2):
            with pytest.raises(UnavailableError, match="does not get the last one"):
                router.client.generate(prompt_token_ids=[CRASH])
        assert [worker.process.poll() for worker in workers] == [9, None]
        assert router.client.generate("Hi", max_tokens=1).choices


def test_a_draining_worker_keeps_a_stream_until_another_worker_is_there_to_take_it():
    [port] = free_ports(1)
    with (
        stand_in("--drain-timeout=0") as old,
        Server("router", "--worker", old.address, f"127.0.0.1:{port}", "--worker-wait=0") as router,
    ):
        stream = router.ready().client.stream(prompt_token_ids=[20], seed=0, max_tokens=60_000)
        responses = [next(stream)]
        old.process.send_signal(signal.SIGTERM)
        eventually(lambda: router.health() is False)
        responses += itertools.islice(stream, 30)
        assert running(old) == 1
        with stand_in(port=port):
            while not router.metric("tokenloom_router_failover_pause_seconds_count"):
                responses.append(next(stream))
            responses += itertools.islice(stream, 3)
            assert old.process.wait(20) == 0
        tokens = joined(responses)[1]
        assert tokens == answer("m", [20], len(tokens))


def test_a_request_waits_past_the_limit_while_a_worker_loads_and_no_longer_once_that_is_gone(tmp_path):
    (loading := tmp_path / "loading").touch()
    with (
        stand_in(env={"LOADING": str(loading)}) as doomed,
        stand_in("--served-model-name=other", env={"LOADING": str(loading)}) as slow,
        ThreadPoolExecutor() as pool,
    ):
        eventually(lambda: doomed.health("liveness") and slow.health("liveness"))
        with Server("router", "--worker", doomed.address, slow.address, "--worker-wait=1") as router:
            eventually(lambda: router.health("accepting"))
            asked = [pool.submit(router.client.generate, "Hi", model=name, max_tokens=1) for name in ("m", "other")]
            assert not wait(asked, timeout=3).done
            doomed.process.kill()
            loading.unlink()
            assert asked[1].result().choices
            assert isinstance(asked[0].exception(), UnavailableError | NotFoundError)


def test_beyond_loopback_a_router_drains_with_a_delay_and_finishes_its_streams_by_default():
    # It listens on loopback all the same, since a test must open no port to the network.
    code = "from tokenloom_router import server; server.is_loopback = lambda host: False; "
    code += "from tokenloom.cli.main import main; main()"
    with fleet(stand_in(), program=(sys.executable, "-c", code)) as (router, _):
        stream = router.client.stream(**ENDLESS)
        next(stream)
        router.process.send_signal(signal.SIGTERM)
        eventually(lambda: router.health() is False)
        with Client(router.address) as late:
            assert late.generate("Hi", max_tokens=1).choices
        eventually(lambda: router.health("liveness") is None)
        assert router.metric("tokenloom_router_requests_running") == 1
        stream.close()
        assert router.process.wait(20) == 0


def test_in_a_change_of_version_a_begun_stream_keeps_its_weights_and_a_waiting_request_takes_the_new_ones():
    [port] = free_ports(1)
    with (
        stand_in("--max-batch-size=1", weights="old") as old,
        Server("router", "--worker", old.address, f"127.0.0.1:{port}") as router,
        ThreadPoolExecutor() as pool,
    ):
        finish = begin(router.ready(), 1000)
        asked = {"prompt_token_ids": [21], "seed": 0, "max_tokens": 5, "timeout": 30}
        waiting = [pool.submit(router.client.generate, **asked) for _ in range(3)]
        eventually(lambda: router.metric("tokenloom_router_requests_queued") == 3)
        old.process.send_signal(signal.SIGTERM)
        with stand_in(weights="new", port=port):
            answers = sorted(joined([each.result()])[1] for each in waiting)
            # One was already in the old worker's queue.
            assert answers == sorted(answer(weights, [21], 5) for weights in ("old", "new", "new"))
            assert finish() == answer("old", [20], 1000)
            assert old.process.wait(20) == 0
            eventually(lambda: lost(router, "drained") == 1)


def test_with_a_drain_delay_a_router_serves_on_while_unready_and_then_closes_its_port_but_not_its_streams():
    flags = ["--drain-delay=2", "--drain-timeout=4", "--log-format=json"]
    # The steps are few and long, so that a busy machine adds little to their three seconds.
    with fleet(stand_in(step=0.1), flags=flags) as (router, _):
        finish, endless = begin(router, 30), router.client.stream(**ENDLESS)
        next(endless)
        assert router.health("accepting")
        router.process.send_signal(signal.SIGTERM)
        eventually(lambda: router.health("accepting") is router.health() is False)
        with Client(router.address) as late:
            assert late.generate("Hi", max_tokens=1).choices
        eventually(lambda: router.health("liveness") is None)
        assert finish() == answer("m", [20], 30)
        with pytest.raises(UnavailableError, match="shut down before this request finished"):
            list(endless)
        assert router.process.wait(20) == 0
        assert all(line.startswith("{") for line in router.log.splitlines())
