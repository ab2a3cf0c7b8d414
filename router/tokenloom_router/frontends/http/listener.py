"""Accepts connections on the HTTP port, and tells TLS from plain text by their first byte.

Prometheus and the kubelet hold no certificate, so a port with TLS stays open to plain text. The application then serves
such a connection nothing but metrics and health.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial

from uvicorn.config import Config
from uvicorn.server import ServerState

from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import RouterOptions
from tokenloom.errors import StartupError
from tokenloom.serving.ports import join_address, listen_tcp
from tokenloom.serving.watched import Watched
from tokenloom.tls import read_authorities, read_identity
from tokenloom_router.frontends.http.connection import Connection

log = logging.getLogger(__name__)

_IDLE_SECONDS = 620  # longer than load balancers keep an idle connection, so that they close it first
_HANDSHAKE_SECONDS = 20.0
_TLS_HANDSHAKE = b"\x16"
_ACCEPTS_AT_ONCE = 128


class Listener:
    def __init__(self, app: Callable[..., Awaitable[None]], process: ProcessOptions, options: RouterOptions) -> None:
        cert, key, ca = process.tls_cert, process.tls_key, process.tls_client_ca
        self.tls = Watched("http_tls", (cert, key, ca), partial(_context, cert, key, ca)) if cert and key else None
        self._host, self.port, self._shared = process.host, options.http_port, options.processes > 1
        self._loop = asyncio.get_running_loop()
        self._state = ServerState()
        self._arriving: set[asyncio.Task[None]] = set()
        config = Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.ERROR,  # it warns of each malformed request
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            limit_connection_max_age=options.max_connection_age,  # type: ignore[arg-type]
        )
        self._connection = partial(Connection, config, self._state, options.reader_timeout)

    def open(self, joins: bool = False) -> str:
        """Returns its URL. It `joins` the port that the router's first process has opened."""
        with contextlib.suppress(ValueError, OSError):  # each stream is a connection, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._socket = listen_tcp(self._host, self.port, "--http-port", self._shared, joins)
        self.port = self._socket.getsockname()[1]
        self._socket.setblocking(False)
        self._listen()
        return f"{'https' if self.tls else 'http'}://{join_address(self._host, self.port)}"

    async def close(self, grace: float) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for task in self._arriving:
            task.cancel()
        for connection in list(self._state.connections):
            connection.shutdown()
        deadline = self._loop.time() + grace
        while self._state.connections and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of file descriptors, most likely
                log.error("cannot accept an HTTP connection: %s", error.strerror)
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(1, self._listen)
                return
            self._arriving.add(task := self._loop.create_task(self._adopt(client)))
            task.add_done_callback(self._arriving.discard)

    async def _adopt(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_adopted:
            unless_adopted.enter_context(client)
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                context = self.tls.value if self.tls and await self._first_byte(client) == _TLS_HANDSHAKE else None
                unless_adopted.pop_all()
                await self._loop.connect_accepted_socket(self._connection, client, ssl=context)

    async def _first_byte(self, client: socket.socket) -> bytes:
        readable = asyncio.Event()
        self._loop.add_reader(client.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(client.fileno())
        return client.recv(1, socket.MSG_PEEK)


def _context(cert: str, key: str, ca: str | None) -> ssl.SSLContext:
    """A new context knows none of the old one's sessions, so a client cannot resume past a replaced authority."""
    read_identity(cert, key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, password="")
        if ca:
            read_authorities(ca)
            context.load_verify_locations(ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:  # they have changed since they were checked
        raise StartupError(f"cannot use {cert} and {key}: {error}") from None
    return context
