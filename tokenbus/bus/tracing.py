"""OpenTelemetry spans whose context propagates in bus messages. Imported only if tracing is enabled."""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_EXPORT_TIMEOUT_S = 2
_PROPAGATOR = TraceContextTextMapPropagator()


class RecordedSpan:
    def __init__(self, span: trace.Span) -> None:
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
        self.traceparent = carrier.get("traceparent")
        self._span = span

    def end(self, error_code: str | None = None) -> None:
        if self._span.is_recording():
            if error_code:
                self._span.set_status(trace.StatusCode.ERROR, error_code)
            self._span.end()


class Tracer:
    def __init__(self, endpoint: str, role: str, process_name: str) -> None:
        resource = Resource.create({"service.name": f"tokenbus-{role}", "service.instance.id": process_name})
        provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces", timeout=_EXPORT_TIMEOUT_S)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("tokenbus")

    def start_span(self, name: str, traceparent: str | None, request_id: str) -> RecordedSpan:
        context = _PROPAGATOR.extract({"traceparent": traceparent} if traceparent else {})
        return RecordedSpan(self._tracer.start_span(name, context, attributes={"tokenbus.request": request_id}))
