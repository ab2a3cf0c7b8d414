"""Prefill and decode on separate workers, and a draining worker's blocks, through real processes."""

import importlib.util
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.support.certificates import dialling, issue, serving
from tests.support.fleets import fleet, running
from tests.support.instruction_sets import needs_kernels
from tests.support.resumption import said
from tests.support.servers import Server, error_line, eventually, run_command

pytestmark = needs_kernels

RECEIVED, FAILURES = "tokenloom_worker_kv_received_tokens_total", "tokenloom_worker_kv_transfer_failures_total"
LONG = {"prompt_token_ids": [10 + each % 199 for each in range(1000)], "max_tokens": 8, "seed": 1, "logprobs": 1}
TOKEN = {"TOKENLOOM_WORKER_TOKEN": "a-token-for-this-test"}


def worker(model, role, *flags, env=TOKEN):
    modest = ("--served-model-name=m", "--device=cpu", "--threads=1", "--kv-cache-memory=64MiB")
    return Server("worker", model, f"--role={role}", *modest, *flags, env=env)


def answer(router, salt):
    return said([router.client.generate(**LONG, cache_salt=salt)])[0]


def computed_in_place(router):
    """A request for the prompt's scores is never split."""
    return said([router.client.generate(**LONG, cache_salt="in place", prompt_logprobs=0)])[0]


def test_a_long_prompt_goes_to_the_prefill_worker_and_no_fault_of_that_changes_the_answer(tiny):
    workers = worker(tiny, "prefill"), worker(tiny, "decode", "--transfer-timeout=3")
    with fleet(*workers, flags=["--worker-timeout=60"], env=TOKEN) as (router, prefill, decode):
        expected = computed_in_place(router)
        router.client.generate("A short prompt", max_tokens=2)
        assert (decode.metric(RECEIVED), prefill.metric("tokenloom_worker_prompt_tokens_total")) == (0, 0)

        assert answer(router, "a") == answer(router, "a") == expected
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (992, 0)
        assert prefill.metric("tokenloom_worker_prompt_tokens_total") == 1000
        eventually(prefill.idle)

        prefill.process.send_signal(signal.SIGSTOP)
        assert answer(router, "stalled") == expected
        with ThreadPoolExecutor() as threads:
            pending = threads.submit(answer, router, "killed")
            eventually(lambda: running(decode) or pending.done())
            prefill.process.kill()
            assert pending.result() == expected
        router.ready(workers=1)
        assert answer(router, "no prefill worker") == expected
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (992, 2)


def test_blocks_travel_under_mutual_tls_and_with_no_decode_worker_the_prefill_worker_answers(tiny, tmp_path):
    files = issue(tmp_path / "tls", trustme.CA(), "workers.test")
    flags = [*dialling(*files), "--worker-tls-name=workers.test"]
    workers = (worker(tiny, role, *serving(*files), env={}) for role in ("prefill", "decode"))
    with fleet(*workers, flags=flags) as (router, _, decode):
        expected = answer(router, "a")
        assert decode.metric(RECEIVED) == 992
        decode.process.kill()
        router.ready(workers=1)
        assert answer(router, "b") == expected


def test_a_decode_worker_that_could_not_check_its_peers_does_not_start(tiny, tmp_path):
    _, cert, key = issue(tmp_path / "tls", trustme.CA(), "127.0.0.1")
    result = run_command("worker", tiny, "--role=decode", "--tls-cert", cert, "--tls-key", key)
    assert "needs --peer-tls-ca" in error_line(result)


def test_a_draining_worker_hands_over_its_blocks(tiny):
    request = LONG | {"max_tokens": 60_000, "ignore_eos": True, "logprobs": None}
    with fleet(*(worker(tiny, "both", "--drain-timeout=0") for _ in range(2)), env=TOKEN) as (router, *workers):
        stream = router.client.stream(**request)
        tokens = list(next(stream).choices[0].token_ids)
        staying, leaving = sorted(workers, key=running)
        leaving.process.terminate()
        received = eventually(lambda: staying.metric(RECEIVED))
        while len(tokens) < received - 1000 + 50:
            tokens += next(stream).choices[0].token_ids
        stream.close()
        assert tokens == list(
            router.client.generate(**request | {"max_tokens": len(tokens)}, cache_salt="alone").choices[0].token_ids
        )
        assert (received >= 992, leaving.process.wait(60)) == (True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["--tensor-parallel-size=2", "--pipeline-parallel-size=2"])
def test_every_rank_gets_its_share(tiny, split):
    with fleet(*(worker(tiny, role, split) for role in ("prefill", "decode")), env=TOKEN) as (router, _, decode):
        assert answer(router, "a") == computed_in_place(router)
        assert decode.metric(RECEIVED) == 992


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs the package nixl")
def test_blocks_travel_over_nixl(tiny):
    with fleet(*(worker(tiny, role) for role in ("prefill", "decode")), env=TOKEN) as (router, prefill, decode):
        assert answer(router, "a") == computed_in_place(router)
        assert decode.metric(RECEIVED) == 992
        assert all("over NIXL" in each.log for each in (prefill, decode))
