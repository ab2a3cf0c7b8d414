"""Real processes, from the manifests' own commands and variables. Only the model and the device are changed."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.support.manifests import EXTRAS, render
from tests.support.pods import MODEL, Cluster
from tests.support.servers import eventually, joined
from tokenloom.client import Client
from tokenloom.errors import UnauthenticatedError, UnavailableError
from tokenloom.tls import ClientTls

ROUTER, WORKER = "tokenloom-router", "tokenloom-worker"
HERE = {"TOKENLOOM_MODEL": MODEL, "TOKENLOOM_DEVICE": "cpu", "TOKENLOOM_THREADS": "1"}
LONG = {"prompt": "Go on", "max_tokens": 1000, "ignore_eos": True, "seed": 1}


def finishes_its_stream_when_deleted(cluster, router, *pods):
    """Gives the pods' exit statuses."""
    with Client(router.address()) as client, ThreadPoolExecutor() as pool:
        expected, stream = joined([client.generate(**LONG)]), client.stream(**LONG)
        first, statuses = next(stream), pool.map(cluster.delete, pods)
        assert joined([first, *stream]) == expected
        return list(statuses)


def test_cpu_pods_serve_follow_a_rollout_and_drain(tmp_path, tiny):
    with Cluster(render("overlays/cpu", **HERE), tmp_path, tiny) as cluster:
        router = cluster.start(ROUTER)
        eventually(lambda: router.probe("liveness"))
        assert not router.probe("startup")
        old = cluster.start(WORKER).ready()
        router.ready()
        assert list((old.folder / "model-cache").rglob("*.weights"))
        assert finishes_its_stream_when_deleted(cluster, router, old) == [0]

        assert router.probe("readiness")
        cluster.start(WORKER).ready()
        assert finishes_its_stream_when_deleted(cluster, router, router) == [0]
        for pod in (router, old):
            assert {json.loads(line)["level"].lower() for line in pod.log.splitlines()} <= {"info", "warning"}


@pytest.mark.parametrize("overlay", ["gpu", "istio"])
def test_the_other_overlays_pods_serve(tmp_path, tiny, overlay):
    with Cluster(render(f"overlays/{overlay}", **HERE), tmp_path, tiny) as cluster:
        cluster.start(WORKER)
        router = cluster.start(ROUTER).ready()
        with Client(router.address()) as client:
            assert client.generate("Hi", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        router.main.send_signal(signal.SIGTERM)
        eventually(lambda: not router.probe("readiness"))
        assert router.probe("liveness")


def test_a_group_of_pods_is_one_worker_and_drains_as_one(tmp_path, tiny):
    manifests = render("overlays/multi-node", **HERE, TOKENLOOM_TENSOR_PARALLEL_SIZE="1")
    size = manifests.of("LeaderWorkerSet")[0]["spec"]["leaderWorkerTemplate"]["size"]
    with Cluster(manifests, tmp_path, tiny) as cluster:
        group = [
            cluster.start(
                "tokenloom-follower" if index else WORKER,
                f"group-{index}",
                {"LWS_LEADER_ADDRESS": "group-0", "LWS_GROUP_SIZE": str(size), "LWS_WORKER_INDEX": str(index)},
            )
            for index in range(size)
        ]
        group[0].ready()
        router = cluster.start(ROUTER).ready()
        finishes_its_stream_when_deleted(cluster, router, *group)  # torchrun itself never exits with 0 on a signal


def _secrets(folder):
    """With the names and the layout that docs/operate/kubernetes.md asks for."""
    authority = trustme.CA()
    for secret, host in (("tokenloom-router-tls", "tokenloom"), ("tokenloom-worker-tls", "tokenloom-workers")):
        (folder / secret).mkdir(parents=True)
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(folder / secret / "tls.crt")
        issued.private_key_pem.write_to_path(folder / secret / "tls.key")
        authority.cert_pem.write_to_path(folder / secret / "ca.crt")
    (folder / "tokenloom-api-keys").mkdir()
    (folder / "tokenloom-api-keys/keys").write_text("a-key-for-this-test name=team\n")
    return {path.name: path for path in folder.iterdir()}


def test_with_tls_and_keys_the_probes_pass_and_only_a_client_with_both_is_served(tmp_path, tiny):
    secrets = _secrets(tmp_path / "secrets")
    tls = ClientTls(ca=str(secrets["tokenloom-router-tls"] / "ca.crt"), name="tokenloom")
    with Cluster(render("overlays/cpu", EXTRAS, **HERE), tmp_path, tiny, secrets) as cluster:
        cluster.start(WORKER).ready()
        address = cluster.start(ROUTER).ready().address()
        with Client(address, api_key="a-key-for-this-test", tls=tls) as client:
            assert client.generate("Hi", max_tokens=1).choices
        with Client(address, tls=tls) as client, pytest.raises(UnauthenticatedError):
            client.generate("Hi", max_tokens=1)
        with Client(address, api_key="a-key-for-this-test") as client, pytest.raises(UnavailableError):
            client.generate("Hi", max_tokens=1)
        assert list((tmp_path / "model-cache").rglob("*.weights"))
