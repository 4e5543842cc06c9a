"""One OpenTelemetry trace for each request, sent by OTLP.

The coordinator makes every span, so workers need no exporter and their clocks do not matter. It
times the request and each leg itself. Of the stages inside a leg, workers report only the lengths.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay import __version__
from kvrelay.coordinator.observe.outcomes import kind_of
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.observe.tracing import ChoiceTrace, Tracer, current_traceparent
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError
from kvrelay.http.logs import current_request_id
from kvrelay.http.server import Handler

_W3C = TraceContextTextMapPropagator()
# An exception's text may quote a prompt, so spans get only its code.
_WITHOUT_EXCEPTIONS: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}


class OtlpTracer(Tracer):
    def __init__(self, endpoint: str, model: str) -> None:
        ours = Resource.create({"service.name": "kvrelay", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # so OTEL_SERVICE_NAME wins
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay", __version__)
        self._model = model

    def wrap(self, route: str, handler: Handler) -> Handler:
        async def traced(http: web.Request) -> web.StreamResponse:
            attributes = {
                "http.request.method": http.method,
                "http.route": route,
                "kvrelay.request_id": current_request_id.get(),
            }
            name, client = f"{http.method} {route}", _W3C.extract(http.headers)
            with (
                self._tracer.start_as_current_span(
                    name, client, SpanKind.SERVER, attributes, **_WITHOUT_EXCEPTIONS
                ) as span,
                _noting_errors(span),
            ):
                response = await handler(http)
                span.set_attribute("http.response.status_code", response.status)
                return response

        return traced

    def begin(self, timeline: Timeline, model: str | None) -> ChoiceTrace:
        return _Spans(self._tracer, timeline, model or self._model)

    def close(self) -> None:
        self._provider.shutdown()


@dataclass
class _Leg:
    span: Span
    start: int  # Unix time in nanoseconds, as all times are here
    end: int = 0


class _Spans(ChoiceTrace):
    def __init__(self, tracer: trace.Tracer, timeline: Timeline, model: str) -> None:
        self._tracer = tracer
        self._timeline = timeline
        self._request = trace.get_current_span()
        self._request.set_attribute("gen_ai.request.model", model)
        if timeline.tenant:
            self._request.set_attribute("kvrelay.tenant", timeline.tenant)
        self._arrived = time.time_ns() - _ns(self._timeline.elapsed_ms())
        self._latest: dict[Role, _Leg] = {}

    @contextmanager
    def leg(self, role: Role, worker: str) -> Iterator[None]:
        attributes: dict[str, str | int] = {
            "kvrelay.worker": worker,
            "kvrelay.choice": self._timeline.choice,
            "kvrelay.attempt": self._timeline.attempts,
        }
        start = time.time_ns()
        span = self._tracer.start_span(
            f"{role} leg", kind=SpanKind.CLIENT, attributes=attributes, start_time=start
        )
        leg = self._latest[role] = _Leg(span, start)
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        before = current_traceparent.set(headers.get("traceparent", ""))
        try:
            with _noting_errors(span):
                yield
            if role == "gen" and (usage := self._timeline.usage):
                span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
        finally:
            current_traceparent.reset(before)
            leg.end = time.time_ns()
            span.end(leg.end)

    def end(self) -> None:
        if not self._request.is_recording():
            return
        timings = self._timeline.timings
        start = self._stage(self._request, "queue", self._arrived, timings.coordinator_queue_ms)
        self._stage(self._request, "routing", start, timings.routing_ms)
        if self._timeline.outcome != "ok":
            _note_outcome(self._request, self._timeline.outcome)

    def add_workers_stages(self) -> None:
        """Each follows the one before it from its leg's start, but decode ends with its leg."""
        timings, gen = self._timeline.timings, self._latest["gen"]
        prefilled = 0
        if self._timeline.ctx:
            ctx = self._latest["ctx"]
            pull = {
                "kvrelay.lender": self._timeline.lender,
                "kvrelay.tokens": timings.pulled_tokens,
            }
            start = self._stage(ctx.span, "pull", ctx.start, timings.pull_ms, pull)
            start = self._stage(ctx.span, "ctx queue", start, timings.ctx_queue_ms)
            prefilled = self._stage(ctx.span, "prefill", start, timings.prefill_ms)
        start = self._stage(gen.span, "gen queue", gen.start, timings.gen_queue_ms)
        # Under generation_first the transfer runs beside the prefill, and cannot end before it.
        start = max(start, prefilled - _ns(timings.transfer_ms or 0))
        about = {"kvrelay.transport": timings.transport, "kvrelay.bytes": timings.transfer_bytes}
        start = self._stage(gen.span, "transfer", start, timings.transfer_ms, about)
        if timings.decode_ms is not None:  # it may be the whole leg, the transfer included
            decode_ms = max(0, min(timings.decode_ms, (gen.end - start) / 1e6))
            self._stage(gen.span, "decode", gen.end - _ns(decode_ms), decode_ms)

    def _stage(
        self,
        parent: Span,
        name: str,
        start: int,
        ms: float | None,
        attributes: dict[str, Any] | None = None,
    ) -> int:
        """Add a span if the stage's length is known, and return its end."""
        if ms is None:
            return start
        known = {key: value for key, value in (attributes or {}).items() if value is not None}
        context, end = trace.set_span_in_context(parent), start + _ns(ms)
        self._tracer.start_span(name, context, attributes=known, start_time=start).end(end)
        return end


@contextmanager
def _noting_errors(span: Span) -> Iterator[None]:
    try:
        yield
    except (asyncio.CancelledError, ConnectionError):
        _note_outcome(span, "cancelled")
        raise
    except Exception as error:
        _note_outcome(span, error.code if isinstance(error, KVRelayError) else KVRelayError.code)
        raise


def _note_outcome(span: Span, outcome: str) -> None:
    """A client's own mistake, or its leaving, is not an error of the cluster."""
    if outcome == "cancelled":
        span.set_attribute("kvrelay.cancelled", True)
        return
    span.set_attribute("error.type", outcome)
    if kind_of(outcome) != "invalid":
        span.set_status(StatusCode.ERROR, outcome)


def _exporter(endpoint: str) -> SpanExporter:
    """OTLP over HTTP posts to a path, and a gRPC address has none."""
    parts = urlsplit(endpoint)
    if parts.scheme in ("http", "https") and parts.path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint)


def _ns(ms: float) -> int:
    return round(ms * 1e6)
