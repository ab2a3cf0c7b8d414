"""TLS on both hops, API keys, and what one key can learn of another."""

import contextlib
from dataclasses import replace

import grpc
import pytest
import trustme

from tests.support.certificates import dialling, issue, serving
from tests.support.engines import random_tokens
from tests.support.fleets import fleet, stand_in
from tests.support.http import call
from tests.support.servers import ENDLESS, Server, error_line, eventually, run_command
from tokenloom.client import Client
from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.errors import StartupError, UnauthenticatedError, UnavailableError
from tokenloom.tls import ClientTls
from tokenloom.v1.inference_pb2 import ListModelsRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub
from tokenloom.worker.v1 import worker_pb2
from tokenloom.worker.v1.worker_pb2_grpc import WorkerStub
from tokenloom_worker.server.access import require_credentials

ANY_PORTS = ("--port=0", "--http-port=0")


def answers(router, **options):
    with Client(router.address, **options) as client, contextlib.suppress(UnavailableError, UnauthenticatedError):
        return bool(client.generate("Hi", max_tokens=1, timeout=10).choices)
    return False


def failing(server, file):
    return server.metric("tokenloom_router_reload_failing", file=file)


def test_mutual_tls_admits_only_the_right_certificates_on_both_hops(tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    ca, cert, key = own = issue(tmp_path / "router", ours, "127.0.0.1")
    stranger = issue(tmp_path / "stranger", theirs, "127.0.0.1")
    worker = stand_in(*serving(*issue(tmp_path / "worker", ours, "workers.test")))
    with fleet(worker, flags=[*serving(*own), *dialling(*own), "--worker-tls-name=workers.test"]) as (router, _):
        assert answers(router, tls=ClientTls(*own))
        for tls in (None, ClientTls(ca), ClientTls(ca, *stranger[1:]), ClientTls(stranger[0], cert, key)):
            assert not answers(router, tls=tls)
        flags = ("--address", router.address, "--ca-cert", ca, "--client-cert", cert, "--client-key", key)
        assert worker.address in run_command("status", *flags).stdout
        assert run_command("bench", *flags, "--requests=1", "--output-tokens=2").returncode == 0
        assert "without TLS" in error_line(run_command("status", *flags[:2]))

        named = ("--worker-tls-name=workers.test",)
        with contextlib.ExitStack() as stack:
            wrong = [
                (),
                dialling(*own),
                (*dialling(ca, *stranger[1:]), *named),
                (*dialling(stranger[0], cert, key), *named),
            ]
            for other in [stack.enter_context(Server("router", "--worker", worker.address, *each)) for each in wrong]:
                eventually(lambda other=other: "cannot reach worker" in other.log)
                assert other.health() is False


def test_certificates_and_their_authority_are_replaced_under_a_running_stream(tmp_path):
    old, new = trustme.CA(), trustme.CA()
    files, before = (issue(tmp_path / name, old, "127.0.0.1") for name in ("servers", "old"))
    with fleet(stand_in(*serving(*files)), flags=[*serving(*files), *dialling(*files)]) as (router, worker):
        client = Client(router.address, tls=ClientTls(*before))
        next(stream := client.stream(**ENDLESS))

        files[2].write_bytes(trustme.CA().issue_cert("other").private_key_pem.bytes())
        eventually(lambda: failing(router, "tls") == failing(router, "worker_tls") == 1)
        assert answers(router, tls=ClientTls(*before))

        issue(tmp_path / "servers", new, "127.0.0.1")
        eventually(lambda: failing(router, "tls") == failing(router, "worker_tls") == 0)
        assert answers(router, tls=ClientTls(*issue(tmp_path / "new", new, "127.0.0.1")))
        assert not answers(router, tls=ClientTls(*before))
        with Server("router", "--worker", worker.address, *dialling(*files)) as fresh:
            assert answers(fresh.ready())

        worker.process.kill()
        worker.process.wait()
        with stand_in(*serving(*files), port=worker.port):
            eventually(lambda: next(stream) and router.metric("tokenloom_router_failover_pause_seconds_count"))
        client.close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-cert={cert}"], "needs both --tls-cert and --tls-key"),
        (["--tls-client-ca={ca}"], "needs both --tls-cert and --tls-key"),
        (["--tls-cert={cert}", "--tls-key={key}.absent"], "tls.key.absent: No such file"),
        (["--tls-cert={key}", "--tls-key={cert}"], "tls.key does not hold PEM certificates"),
        (["--tls-cert={ca}", "--tls-key={key}"], "key values mismatch"),
        (["--worker-tls-cert={cert}", "--worker-tls-key={key}"], "needs --worker-tls-ca"),
        (["--worker-tls-ca={ca}", "--worker-tls-cert={cert}"], "without its key"),
        (["--api-keys-file={key}.absent"], "No such file"),
        (["--api-keys-file="], "--api-keys-file is ''"),
    ],
)
def test_a_router_does_not_start_with_half_its_protection(tmp_path, flags, message):
    paths = dict(zip(("ca", "cert", "key"), issue(tmp_path, trustme.CA(), "127.0.0.1"), strict=True))
    result = run_command("router", "--worker=127.0.0.1:1", *ANY_PORTS, *(flag.format(**paths) for flag in flags))
    assert message in error_line(result)
    assert result.returncode == 2


def test_every_call_but_health_needs_a_key_and_keys_change_without_a_restart(tmp_path):
    (keys := tmp_path / "keys").write_text("first-secret name=alice\n")
    with fleet(stand_in(), flags=["--api-keys-file", keys, "--log-level=debug"]) as (router, _):
        client = router.client
        for ask in (client.list_models, lambda: client.tokenize(""), lambda: client.detokenize([1]), client.generate):
            with pytest.raises(UnauthenticatedError, match="needs an API key"):
                ask()
        with pytest.raises(UnauthenticatedError):
            next(client.stream("Hi"))
        with grpc.insecure_channel(router.address) as channel:
            assert (
                InferenceStub(channel).ListModels(ListModelsRequest(), metadata=[("x-api-key", "first-secret")]).models
            )
        assert run_command("status", "--address", router.address, env={"TOKENLOOM_API_KEY": "first-secret"}).stdout
        assert not answers(router, api_key="second-secret")

        keys.write_text("second-secret name=alice\n")
        eventually(lambda: answers(router, api_key="second-secret"))
        assert not answers(router, api_key="first-secret")
        keys.write_text("third-secret name=bob\nfourth-secret weight=heavy\n")
        eventually(lambda: failing(router, "api_keys"))
        assert [answers(router, api_key=f"{key}-secret") for key in ("second", "third", "fourth")] == [
            False,
            True,
            False,
        ]
        keys.write_text("")
        eventually(lambda: not failing(router, "api_keys"))
        assert not answers(router, api_key="third-secret")
        assert not answers(router)

        keys.write_text("bob-secret name=bob\nadmin-secret metrics=all\n")
        eventually(lambda: router.metric("tokenloom_router_key_requests_total", "admin-secret", outcome="ok") == 2)
        assert router.metric("tokenloom_router_key_tokens_total", "admin-secret", key="alice", kind="generation") == 1
        for key, named in (("", set()), ("wrong", set()), ("bob-secret", {"bob"}), ("admin-secret", {"alice", "bob"})):
            assert {name for name in ("alice", "bob") if name in str(router.samples(key))} == named
        assert "-secret" not in router.log + str(router.samples("admin-secret"))


def test_serve_enforces_the_key_in_its_variable_and_its_workers_are_no_way_round_it(tiny):
    with Server("serve", tiny, "--device=cpu", env={"TOKENLOOM_API_KEY": "a-secret"}) as server:
        assert [answers(server.ready(), api_key=key) for key in (None, "other", "a-secret")] == [False, False, True]
        assert [call(server, "/v1/models", None, {"x-api-key": key}).status for key in ("", "a-secret")] == [401, 200]
        assert not any("a-secret" in " ".join(child.cmdline()) for child in server.process.children())
        with Client(server.address, api_key="a-secret") as client:
            assert worker_statuses(client.list_models()[0].workers[0].address, "") == {"UNAUTHENTICATED"}


def worker_statuses(address, token):
    """Of each call that a worker has."""
    with grpc.insecure_channel(address) as channel:
        stub, options = WorkerStub(channel), {"metadata": [("authorization", f"Bearer {token}")], "timeout": 30}
        calls = [
            stub.Session(iter(()), **options),
            stub.GetMetrics.future(worker_pb2.GetMetricsRequest(), **options),
            stub.ListAdapters.future(worker_pb2.ListAdaptersRequest(), **options),
            stub.DescribeAdapter.future(worker_pb2.DescribeAdapterRequest(), **options),
        ]
        with contextlib.suppress(grpc.RpcError):
            list(calls[0])
        return {each.code().name for each in calls}


def test_a_worker_with_tokens_answers_probes_and_only_those_routers_that_show_one():
    worker = stand_in(env={"TOKENLOOM_WORKER_TOKEN": "new-token,old-token"})
    with fleet(worker, flags=["--worker-metrics"], env={"TOKENLOOM_WORKER_TOKEN": "old-token\n"}) as (router, _):
        assert answers(router)
        assert router.metric("tokenloom_worker_requests_total") == 1
        assert worker.health()
        assert worker_statuses(worker.address, "") == worker_statuses(worker.address, "new") == {"UNAUTHENTICATED"}
        assert worker_statuses(worker.address, "new-token") == {"OK", "NOT_FOUND"}
        with Server("router", "--worker", worker.address) as other:
            eventually(lambda: "--worker-token is missing" in other.log)
            assert other.health() is False


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_worker_beyond_loopback_needs_a_token_or_certificates_or_a_mesh(host):
    everywhere, worker = ProcessOptions(host=host), WorkerOptions()
    for process in (everywhere, replace(everywhere, tls_cert="tls.crt", tls_key="tls.key")):
        with pytest.raises(StartupError, match="TOKENLOOM_WORKER_TOKEN"):
            require_credentials(process, worker)
    require_credentials(replace(everywhere, worker_token=("t",)), worker)
    require_credentials(replace(everywhere, tls_client_ca="ca.crt"), worker)
    require_credentials(everywhere, WorkerOptions(trust_network=True))


def test_a_worker_with_no_credentials_exits_before_it_listens_or_loads():
    assert "anyone who reaches it" in error_line(run_command("worker", "absent", "--host=0.0.0.0", *ANY_PORTS))


@pytest.mark.parametrize("shared", [False, True])
def test_keys_share_cached_prefixes_only_if_the_operator_says_so(served, tmp_path, shared):
    (keys := tmp_path / "keys").write_text("a name=alice\nb name=bob\nc name=alice\n")
    worker, prompt = served.client.list_models()[0].workers[0].address, random_tokens(40, 500 + shared)
    with Server("router", "--worker", worker, "--api-keys-file", keys, *["--share-prefix-cache"][:shared]) as router:

        def cached(server, key, salt=""):
            with Client(server.address, api_key=key) as client:
                return client.generate(prompt_token_ids=prompt, max_tokens=1, cache_salt=salt).usage.cached_tokens

        assert [cached(router.ready(), key) for key in "abc"] == [0, 32 * shared, 32]
        assert [cached(served, None, salt) for salt in ("alice", "alice ")] == [0, 0]
