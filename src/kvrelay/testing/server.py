"""One coordinator or worker, as a test talks to it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from signal import Signals
from typing import Any

import psutil

from kvrelay.core.faults import Action, Point
from kvrelay.core.network import bearer
from kvrelay.launch.engines import engine_of
from kvrelay.launch.server import ServerProcess
from kvrelay.testing.client import Call, Json, Reply

Prompt = str | Sequence[int]


class Server(ServerProcess):
    """Its HTTP interface and, if it was started here, its process."""

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60,
    ) -> Call:
        """Send `body` (JSON, or bytes as they are) with the right key, and do not wait."""
        is_admin = path.startswith(("/stats", "/transfers", "/faults", "/drain"))
        is_public = self.role == "coordinator" and path.startswith("/v1/")
        key = self.api_key if is_public else self.secret or self.api_key
        url = (self.admin_url if is_admin else self.url) + path
        return Call(method, url, body, {**bearer(key), **(headers or {})}, timeout)

    def get(self, path: str, **options: Any) -> Reply:
        return self.call("GET", path, **options).reply()

    def post(self, path: str, body: Any = None, **options: Any) -> Reply:
        return self.call("POST", path, body, **options).reply()

    def delete(self, path: str, **options: Any) -> Reply:
        return self.call("DELETE", path, **options).reply()

    def send(
        self, prompt: Prompt, *, request_id: str | None = None, timeout: float = 60, **fields: Any
    ) -> Call:
        """Begin a completion: greedy, of 8 tokens whatever they are, unless `fields` differ."""
        body = {
            "prompt": prompt if isinstance(prompt, str) else list(prompt),
            "max_tokens": 8,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            **fields,
        }
        headers = {"X-Request-Id": request_id} if request_id else {}
        return self.call("POST", "/v1/completions", body, headers=headers, timeout=timeout)

    def complete(self, prompt: Prompt, **fields: Any) -> Reply:
        return self.send(prompt, **fields).reply()

    def stats(self) -> Json:
        stats: Json = self.get("/stats").ok().body
        return stats

    def transfers(self, **options: Any) -> list[Json]:
        transfers: list[Json] = self.get("/transfers", **options).ok().body["transfers"]
        return transfers

    def is_clean(self) -> bool:
        stats = self.stats()
        blocks = stats["blocks"]
        return not (blocks["active"] or blocks["held"] or stats["transfers"]["in_flight"])

    def inject(self, point: Point, action: Action, **rule: Any) -> None:
        """Add a fault rule; `rule` may hold request_id, probability, count and ms."""
        self.post("/faults", {"point": point, "action": action, **rule}).ok()

    def faults(self) -> list[Json]:
        """The rules, each with how often it has `fired`."""
        rules: list[Json] = self.get("/faults").ok().body["rules"]
        return rules

    @property
    def has_side_port(self) -> bool:
        """Whether it is another project's server with kvrelay's connector."""
        return self.admin_url != self.url

    def freeze(self) -> None:
        self._signal_server(Signals.SIGSTOP)

    def thaw(self) -> None:
        self._signal_server(Signals.SIGCONT)

    def restart(self, *, env: Mapping[str, str] | None = None, **settings: Any) -> None:
        """Kill it if it is running, start it on the same port, and wait until it is healthy."""
        self.kill()
        self.start(env=env, **settings)
        self.wait_healthy()

    def _signal_server(self, number: Signals) -> None:
        """A supervised server is its supervisor's child, and leads a process group of its own."""
        self.signal(number)
        if self.running and engine_of(self._launch.config).is_supervised:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for child in psutil.Process(self.pid).children():
                    os.killpg(child.pid, number)
