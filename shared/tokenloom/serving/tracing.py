"""Spans that continue a caller's W3C trace. These only pass the context on; those of `otlp.py` also record."""

import os
import re
from collections.abc import Mapping

Attributes = Mapping[str, str | int | float | list[str]]

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class Span:
    recording = False

    def __init__(self, carrier: Mapping[str, str]) -> None:
        self.carrier = carrier  # traceparent and tracestate, for the next hop

    @property
    def trace_id(self) -> str:
        match = _TRACEPARENT.match(self.carrier.get("traceparent", ""))
        return match[1] if match else ""

    def call(self, name: str, attributes: Attributes) -> "Span":
        """A child, for a call to another process."""
        return self

    def event(self, name: str) -> None:
        pass

    def end(self, error: str | None = None, attributes: Attributes | None = None, name: str | None = None) -> None:
        """`error` is a kind of error, never its message, which may quote a request."""


class Tracer:
    def serve(self, name: str, carrier: Mapping[str, str]) -> Span:
        """A span for a call from another process."""
        return Span(carrier)

    def close(self) -> None:
        """Sends what is left. It blocks, for two seconds at most."""


def start_tracer(role: str, endpoint: str | None) -> Tracer:
    variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not (endpoint or any(map(os.environ.get, variables))) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return Tracer()
    from tokenloom.serving.otlp import OtlpTracer

    return OtlpTracer(f"tokenloom-{role}", endpoint)
