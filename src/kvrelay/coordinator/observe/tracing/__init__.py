"""Request tracing. The classes here do nothing, and stand in while tracing is off.

Their subclasses in `otlp`, and OpenTelemetry with them, are imported only if it is on.
"""

import logging
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.http.server import Handler

log = logging.getLogger(__name__)

# The W3C header that makes a worker's own spans children of the current leg. Empty if untraced.
current_traceparent: ContextVar[str] = ContextVar("traceparent", default="")

_NO_SPAN = nullcontext()


class ChoiceTrace:
    """The spans of one choice's way through the relay."""

    def leg(self, role: Role, worker: str) -> AbstractContextManager[None]:
        return _NO_SPAN

    def add_workers_stages(self) -> None:
        """A decode leg has succeeded, and the timeline has all that the workers will report."""

    def end(self) -> None:
        """The choice's timeline has its outcome."""


_UNTRACED = ChoiceTrace()


class Tracer:
    def wrap(self, route: str, handler: Handler) -> Handler:
        """Give each request to `handler` a span, which is the parent of all its others."""
        return handler

    def begin(self, timeline: Timeline, model: str | None) -> ChoiceTrace:
        return _UNTRACED

    def close(self) -> None:
        """Send the spans that are still waiting."""


def make_tracer(config: ClusterConfig) -> Tracer:
    if not (endpoint := config.otlp_config.otlp_traces_endpoint):
        return Tracer()
    try:
        from kvrelay.coordinator.observe.tracing.otlp import OtlpTracer
    except ModuleNotFoundError as error:  # TensorRT-LLM's files have the key, and must still serve
        log.error("otlp_config needs `pip install '.[otlp]'`, so no traces are sent: %s", error)
        return Tracer()
    return OtlpTracer(endpoint, config.served_model_name or config.model)
