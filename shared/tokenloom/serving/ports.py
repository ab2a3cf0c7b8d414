"""Opens a server's ports, or says in one line why it cannot."""

import contextlib
import errno
import ipaddress
import os
import socket
from functools import partial
from pathlib import Path

import grpc
from prometheus_client import CollectorRegistry, start_http_server

from tokenloom.errors import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server on `host`."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host!r}: {error}; choose another --host") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def listen_grpc(
    server: grpc.aio.Server,
    host: str,
    port: int,
    tls: grpc.ServerCredentials | None = None,
    flag: str = "--port",
    joins: bool = False,
) -> str:
    """Returns the address, with the real port if `port` is 0. One that `joins` another process finds it in use."""
    try:
        # gRPC would log a long line of its own and hide the reason. It would also settle for
        # one of a name's addresses, so each is tried here first.
        for family, _, _, _, address in () if joins else socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                if family != socket.AF_INET6 or ":" in host or error.errno == errno.EADDRINUSE:
                    raise
        target = join_address(host, port)
        return join_address(host, server.add_secure_port(target, tls) if tls else server.add_insecure_port(target))
    except (OSError, RuntimeError) as error:
        raise _cannot_listen(host, port, flag, error) from None


def stop_listening(address: str) -> None:
    """Refuses new connections to a gRPC port of this process, and leaves those that are open alone.

    gRPC can only stop as a whole, which cancels the calls on connections that it has just accepted. It hides its
    sockets, so they are looked for among the open files. Where that fails, they close with the server.
    """
    port = int(address.rpartition(":")[2])
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            found = socket.socket(fileno=int(descriptor.name))
            try:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.family != socket.AF_UNIX and found.getsockname()[1] == port:
                    found.shutdown(socket.SHUT_RDWR)
            finally:
                found.detach()


def listen_tcp(host: str, port: int, flag: str, shared: bool = False, joins: bool = False) -> socket.socket:
    """The kernel deals the connections to a `shared` port among the process that opens it and each that `joins`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listen = partial(socket.create_server, address, family=family, backlog=4096, dualstack_ipv6=host == "::")
        if shared and not joins:
            listen().close()  # or it would silently share the port of another server
        return listen(reuse_port=shared)
    except OSError as error:
        raise _cannot_listen(host, port, flag, error) from None


def listen_metrics(registry: CollectorRegistry, host: str, port: int) -> str:
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise _cannot_listen(host, port, "--http-port", error) from None
    return f"http://{join_address(host, server.server_port)}/metrics"


def _cannot_listen(host: str, port: int, flag: str, error: Exception) -> StartupError:
    code = getattr(error, "errno", None) or 0
    reason = os.strerror(code) if code > 0 else getattr(error, "strerror", None) or str(error)
    remedy = flag if code in (errno.EADDRINUSE, errno.EACCES, 0) else "--host"
    return StartupError(f"cannot listen on {join_address(host, port)}: {reason}; choose another {remedy}")
