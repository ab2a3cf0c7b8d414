import contextlib
import json
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.manifests import EXTRAS, OVERLAYS, render
from tests.support.ports import free_ports
from tests.support.servers import eventually
from tests.support.tools import tool

_STACKS = {name: (f"overlays/{name}", ()) for name in OVERLAYS} | {
    "base": ("base", ()),
    "extras": ("overlays/cpu", EXTRAS),
    "multi-node with extras": ("base", ("gpu", *EXTRAS, "multi-node")),
}


@pytest.fixture(scope="session", params=_STACKS)
def manifests(request):
    return render(*_STACKS[request.param])


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a real API server, which has no nodes and no controllers."""
    folder, (etcd, peer, port) = tmp_path_factory.mktemp("api-server"), free_ports(3)
    subprocess.run([tool("openssl"), "genrsa", "-out", "key"], cwd=folder, check=True, capture_output=True)
    Path(folder, "tokens").write_text("test,admin,1,system:masters\n")
    store = f"http://127.0.0.1:{etcd}"
    servers = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls=http://127.0.0.1:{peer}",
        f"""kube-apiserver --etcd-servers={store} --secure-port={port} --cert-dir=. --token-auth-file=tokens
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test""",
    ]
    client = [tool("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=test", "--kubeconfig=/dev/null"]
    client += ["--certificate-authority=apiserver.crt", "--cache-dir=cache"]

    def run(*arguments, objects=()):
        text = "\n".join(map(json.dumps, objects))
        return subprocess.run([*client, *arguments], input=text, cwd=folder, capture_output=True, text=True)

    run.server, run.folder = f"https://127.0.0.1:{port}", folder  # for other clients
    with contextlib.ExitStack() as held:
        log = held.enter_context(Path(folder, "log").open("w"))
        for name, *flags in map(str.split, servers):
            process = held.enter_context(psutil.Popen([tool(name), *flags], cwd=folder, stdout=log, stderr=log))
            held.callback(process.kill)
        eventually(lambda: run("get", "--raw=/readyz").returncode == 0)
        yield run
