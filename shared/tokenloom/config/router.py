"""The router's options, and those for reaching its workers."""

import re
from dataclasses import dataclass

from tokenloom.config.flags import (
    address,
    bearer_token,
    file_path,
    integer,
    one_of,
    option,
    period,
    port_number,
    seconds,
)
from tokenloom.sizes import parse_size


def _origin(text: str) -> str:
    """In the form that a browser sends."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://(\[[\da-f:]+\]|[\w.-]+)(:\d+)?", origin):
        raise ValueError("expected a scheme and a host with no path, such as http://localhost:3000, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _model_alias(text: str) -> str:
    """A bare * would also take the name of a model whose workers have yet to connect."""
    if not re.fullmatch(r"[^=*]+\*?=.+", text):
        raise ValueError("expected ALIAS=MODEL, where ALIAS is a name, or the start of one and *, such as claude-*")
    return text


@dataclass(frozen=True)
class RouterOptions:
    port: int = option(50051, "gRPC port; 0 takes a free one.", port_number, "PORT", heading="serving")
    http_port: int = option(
        8000, "Port for the OpenAI API, /health and /metrics; 0 takes a free one.", port_number, "PORT"
    )
    processes: int = option(
        1, "Router processes, which share the ports and use up to one core each.", integer(1, 64), "N"
    )
    model_alias: tuple[str, ...] = option(
        (),
        "Other names for a model or adapter, such as 'claude-*=MODEL'. A served name wins, then the first match.",
        _model_alias,
        "ALIAS=MODEL",
    )
    drain_delay: float | None = option(
        None,
        "After SIGTERM, take new requests for this long, then close the port. Unset: 5; on loopback, refuse them.",
        seconds,
        "SECONDS",
    )
    max_connection_age: float | None = option(
        None, "Ask clients to reconnect after this long, which spreads them over routers.", period, "SECONDS"
    )
    max_queue: int = option(
        1024,
        "Answers that may wait for a model, beyond those its workers can run. The excess is refused.",
        integer(0),
        "N",
        heading="queue and routing",
    )
    max_queued_images: int | None = option(
        None, "Most bytes of image files in all requests in progress. Unset: 512MiB.", parse_size, "SIZE"
    )
    worker_wait: float = option(
        30.0, "How long a request waits when no worker is ready or loading.", seconds, "SECONDS"
    )
    max_stream_backlog: int = option(
        65536,
        "End a stream whose reader is this many tokens behind. Each alternative in logprobs counts as one.",
        integer(1),
        "N",
    )
    reader_timeout: float = option(
        120.0,
        "How long to wait for a client that leaves a finished answer unread, or that stalls over HTTP.",
        period,
        "SECONDS",
    )
    worker_timeout: float = option(5.0, "A worker that is silent for this long counts as lost.", period, "SECONDS")
    routing: str = option(
        "cache-aware",
        "How to choose a worker: cache-aware, least-loaded or round-robin.",
        one_of("cache-aware", "least-loaded", "round-robin"),
        "POLICY",
    )
    api_key: str | None = option(
        None, "Require this API key.", bearer_token, "KEY", secret=True, protects=True, heading="security"
    )
    api_keys_file: str | None = option(
        None,
        "Require one of the API keys in this file, one a line. It is read again when it changes.",
        file_path,
        "FILE",
        protects=True,
    )
    allowed_origins: tuple[str, ...] = option(
        (), "Web pages that may call the HTTP port, such as http://localhost:3000, or * for all.", _origin, "ORIGIN"
    )
    share_prefix_cache: bool = option(False, "Let different API keys share cached prefixes.")
    log_prompts: bool = option(False, "Log a line for each request, with its prompt.", heading="logs and traces")


@dataclass(frozen=True)
class FleetOptions:
    worker: tuple[str, ...] = option(
        (), "Required. Workers: host:port for one, dns:///name:port for all of a name's addresses.", address, "ADDR"
    )
    worker_metrics: bool = option(False, "Include the workers' metrics in this router's /metrics.")
    dns_interval: float = option(2.0, "How often dns:/// names are resolved again.", period, "SECONDS")
    expect_model: tuple[str, ...] = option(
        (), "Stay not ready until each of these models has had a worker, and let requests wait for it.", metavar="NAME"
    )
    min_transfer_tokens: int = option(
        256,
        "A worker that lacks this many tokens pulls their blocks from a prefill or a draining worker.",
        integer(1),
        "N",
    )
    worker_tls_ca: str | None = option(
        None,
        "Reach workers over TLS, and trust these authorities.",
        file_path,
        "FILE",
        protects=True,
        heading="security",
    )
    worker_tls_cert: str | None = option(None, "A certificate chain to show to workers.", file_path, "FILE")
    worker_tls_key: str | None = option(None, "The private key of --worker-tls-cert.", file_path, "FILE")
    worker_tls_name: str | None = option(
        None, "The name in the workers' certificates. Unset: the host in --worker.", metavar="NAME"
    )
