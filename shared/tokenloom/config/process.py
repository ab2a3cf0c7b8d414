"""The options of every server process: its address, logs and TLS."""

import re
from dataclasses import dataclass

from tokenloom.config.flags import bearer_token, file_path, integer, one_of, option, seconds


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]+/?", text):
        raise ValueError("expected http://host:port or https://host:port")
    return text


@dataclass(frozen=True)
class ProcessOptions:
    host: str = option(
        "127.0.0.1", "Address to listen on; 0.0.0.0 for every interface.", metavar="HOST", heading="serving"
    )
    health_port: int | None = option(
        None,
        "A further port with only gRPC health and no TLS, for probes.",
        integer(1, 65535),
        "PORT",
    )
    drain_timeout: float | None = option(
        None,
        "This long after SIGTERM a router ends its streams, and a worker hands over those that can move. "
        "Unset: a router lets them finish, and a worker hands over after 25 s.",
        seconds,
        "SECONDS",
    )
    log_level: str = option(
        "info",
        "One of debug, info, warning, error.",
        one_of("debug", "info", "warning", "error"),
        "LEVEL",
        heading="logs and traces",
    )
    log_format: str = option(
        "text", "text, or json, which also has a line for each request.", one_of("text", "json"), "FORMAT"
    )
    otlp_endpoint: str | None = option(
        None, "Send traces to this OTLP/gRPC collector. Unset: OTEL_EXPORTER_OTLP_ENDPOINT, or none.", _url, "URL"
    )
    tls_cert: str | None = option(
        None,
        "Serve requests over TLS, with this PEM certificate chain.",
        file_path,
        "FILE",
        protects=True,
        heading="security",
    )
    tls_key: str | None = option(
        None, "The private key of --tls-cert. Both are read again when they change.", file_path, "FILE", protects=True
    )
    tls_client_ca: str | None = option(
        None, "Require client certificates from these authorities.", file_path, "FILE", protects=True
    )
    worker_token: tuple[str, ...] = option(
        (),
        "A secret that routers show to workers. A router sends the first, and a worker takes any.",
        bearer_token,
        "TOKEN",
        secret=True,
        protects=True,
    )
