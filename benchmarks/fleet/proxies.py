"""Real gRPC proxies in front of routers, set up so that none of them repeats a call that a router has answered."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.fleet.tools import find_tool
from benchmarks.harness.processes import Process

_NGINX = """
daemon off;
master_process off;
user {owner};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream routers {{ {servers} }}
    server {{
        listen {address} http2;
        keepalive_requests 1000000;
        location / {{
            grpc_pass grpc://routers;
            grpc_next_upstream error timeout non_idempotent;
        }}
    }}
}}
"""


def _traefik(folder: Path, address: str, routers: Sequence[str]) -> list[str]:
    """It asks each router for its health, and never retries."""
    balancer = {
        "servers": [{"url": f"h2c://{router}"} for router in routers],
        "healthCheck": {"mode": "grpc", "interval": "250ms", "timeout": "5s"},
    }
    routes = {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "tokenloom"}},
        "services": {"tokenloom": {"loadBalancer": balancer}},
    }
    (folder / "routes.yaml").write_text(json.dumps({"http": routes}))
    flags = (f"--entrypoints.grpc.address={address}", f"--providers.file.filename={folder}/routes.yaml")
    return [find_tool("traefik"), "--global.checknewversion=false", "--global.sendanonymoususage=false", *flags]


def _nginx(folder: Path, address: str, routers: Sequence[str]) -> list[str]:
    """It has no health checks, and tries the next router when one refuses the connection."""
    servers = " ".join(f"server {router} max_fails=0;" for router in routers)
    owner = f"{folder.owner()} {folder.group()}"
    (folder / "nginx.conf").write_text(_NGINX.format(owner=owner, servers=servers, address=address))
    return [find_tool("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]


_PROXIES: dict[str, Callable[[Path, str, Sequence[str]], list[str]]] = {"traefik": _traefik, "nginx": _nginx}


@contextlib.contextmanager
def start_proxy(name: str, address: str, routers: Sequence[str]) -> Iterator[Process]:
    if name not in _PROXIES:
        raise SystemExit(f"the proxy is {name!r}; expected one of {', '.join(_PROXIES)}")
    with tempfile.TemporaryDirectory() as folder, Process(_PROXIES[name](Path(folder), address, routers)) as process:
        yield process
