"""Spans that OpenTelemetry's SDK sends to a collector. Only a process that traces imports this."""

import threading
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenloom.serving.tracing import Attributes, Span, Tracer

_W3C = TraceContextTextMapPropagator()
_CLOSE_SECONDS = 2.0


class _OtlpSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span, self._context = tracer, span, trace.set_span_in_context(span)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        super().__init__(carrier)
        self.recording = span.is_recording()

    def call(self, name: str, attributes: Attributes) -> Span:
        return _OtlpSpan(self._tracer, self._tracer.start_span(name, self._context, trace.SpanKind.CLIENT, attributes))

    def event(self, name: str) -> None:
        self._span.add_event(name)

    def end(self, error: str | None = None, attributes: Attributes | None = None, name: str | None = None) -> None:
        self._span.set_attributes(attributes or {})
        if name:
            self._span.update_name(name)
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class OtlpTracer(Tracer):
    def __init__(self, service: str, endpoint: str | None) -> None:
        resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenloom")

    def serve(self, name: str, carrier: Mapping[str, str]) -> Span:
        return _OtlpSpan(self._tracer, self._tracer.start_span(name, _W3C.extract(carrier), trace.SpanKind.SERVER))

    def close(self) -> None:
        # A collector that is down must not use up the pod's grace period.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)
