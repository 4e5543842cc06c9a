"""Asks a server how it is, from code that has no event loop."""

import http.client
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

T = TypeVar("T")

UNREACHABLE = (OSError, http.client.HTTPException)  # what a dead or silent server raises


def connect(url: str, timeout: float) -> tuple[http.client.HTTPConnection, str]:
    """A connection to the server of `url`, and the path and query to ask it for."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return kind(parts.hostname or "", parts.port, timeout=timeout), target


def read_body(response: http.client.HTTPResponse) -> Any:
    """JSON, or else text."""
    data = response.read()
    is_json = response.headers.get_content_subtype() == "json"
    return msgspec.json.decode(data) if is_json else data.decode(errors="replace")


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def get(url: str, key: str | None, timeout: float) -> tuple[int, Any]:
    """The status and the body."""
    connection, target = connect(url, timeout)
    with closing(connection):
        connection.request("GET", target, headers=bearer(key))
        response = connection.getresponse()
        return response.status, read_body(response)


def wait_until(condition: Callable[[], T], what: str = "a condition", timeout: float = 30) -> T:
    """Poll until `condition` gives something true, and return that."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        if result := condition():
            return result
        if waited > timeout:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(min(0.05, 0.002 + waited / 20))
