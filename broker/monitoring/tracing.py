"""Sends OpenTelemetry spans, if `configure` was called. A call's spans all share one trace.

The lease holds the context of the call's first span, so any process can add a span under it. Each
span is sent when it has ended, so a process that is killed loses only its own open spans.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stayline import StaylineError, __version__

Attributes = Mapping[str, str | int | float | None]

_EXPORT_DELAY_MS, _EXPORT_TIMEOUT = 500, 2

_provider: Any = None
_tracer: Any = None
_propagator: Any = None
includes_words = False
"""Whether spans may hold what the caller and the model said."""


def configure(endpoint: str, service: str, instance: str, *, words: bool) -> None:
    """Export to the OTLP/HTTP collector whose base URL is `endpoint`."""
    global _provider, _tracer, _propagator, includes_words
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    except ImportError as error:
        raise StaylineError("missing_extra", f"{error}. Install Stayline's `otel` extra") from None
    resource = Resource.create({"service.name": service, "service.instance.id": instance})
    url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    exporter = OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT)
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    _provider.add_span_processor(
        BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_DELAY_MS)
    )
    _tracer = _provider.get_tracer("stayline", __version__)
    _propagator, includes_words = TraceContextTextMapPropagator(), words


def is_on() -> bool:
    return _tracer is not None


def flush() -> None:
    if _provider is not None:
        _provider.force_flush(_EXPORT_TIMEOUT * 1000)


@contextmanager
def first_span(name: str, parent: str | None) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield the new span's `traceparent`, and a dict to fill with its attributes.

    The span starts a new trace if `parent` is missing or invalid.
    """
    attributes: dict[str, Any] = {}
    span = _start(name, parent or "", None) if is_on() else None
    try:
        yield span and _traceparent(span), attributes
    except StaylineError as error:
        attributes["error.type"] = error.code
        raise
    finally:
        if span is not None:
            _end(span, attributes, None)


def add_span(
    parent: str | None, name: str, start: float, end: float, attributes: Attributes
) -> str | None:
    """Add a span that has ended, and return its `traceparent`. Times are Unix times in seconds."""
    if parent is None or not is_on():
        return None
    span = _start(name, parent, round(start * 1e9))
    _end(span, attributes, round(max(start, end) * 1e9))
    return _traceparent(span)


def _start(name: str, parent: str, at: int | None) -> Any:
    return _tracer.start_span(name, _propagator.extract({"traceparent": parent}), start_time=at)


def _end(span: Any, attributes: Attributes, at: int | None) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if attributes.get("error.type"):
        span.set_status(StatusCode.ERROR)
    span.end(at)


def _traceparent(span: Any) -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
