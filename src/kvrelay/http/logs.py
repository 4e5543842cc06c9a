"""Logs as text or JSON, each line carrying the id of the request that caused it."""

import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError
from msgspec import json

from kvrelay.core.config import ProcessConfig

# Tasks inherit it. Code that runs outside the request's task passes `extra={"request_id": ...}`.
current_request_id: ContextVar[str] = ContextVar("request_id", default="")
current_tenant: ContextVar[str | None] = ContextVar("tenant", default=None)

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        request_id = getattr(record, "request_id", "") or current_request_id.get()
        message = record.getMessage().encode(errors="backslashreplace").decode()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {
                "time": time,
                "level": record.levelname.lower(),
                "process": self._process,
                "request_id": request_id,
                "tenant": current_tenant.get(),
                "message": message,
                "traceback": trace,
            }
            return json.encode({key: value for key, value in line.items() if value}).decode()
        scope = f"{self._process} [{request_id}]" if request_id else self._process
        # Escaped, so that text from outside can neither forge a line nor drive a terminal.
        return f"{time} {record.levelname} {scope} {message.translate(_ESCAPES)}\n{trace}".rstrip()


def _without_bad_requests(record: logging.LogRecord) -> bool:
    """aiohttp quotes the bytes that it cannot parse, and they may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | RequestPayloadError)


def configure_logging(config: ProcessConfig, process: str) -> None:
    """Send this process's logs to standard error, under a name such as `gen:8002`."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, config.log_format == "json"))
    handler.addFilter(_without_bad_requests)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kvrelay").setLevel(config.log_level.upper())
    logging.captureWarnings(True)
