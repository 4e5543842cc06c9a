"""One coordinator or worker: its HTTP interface and, if it was started here, its process."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

from kvrelay.core.config import ClusterConfig, load_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.faults import Action, Point
from kvrelay.testing import launcher
from kvrelay.testing.client import UNREACHABLE, Call, Json, Reply, wait_until

Prompt = str | Sequence[int]

START_TIMEOUT = 1800.0  # a model may have to be downloaded


@dataclass
class Launch:
    """How to start a server."""

    config: ClusterConfig
    config_file: Path
    log_file: Path | None  # None for this process's standard error
    env: dict[str, str]
    fork: bool


@dataclass(eq=False)
class Server:
    role: str  # "coordinator", "ctx" or "gen"
    name: str
    url: str
    admin_url: str  # where /stats, /transfers and /faults are
    secret: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    launch: Launch | None = field(default=None, repr=False)
    process: launcher.Process | None = field(default=None, repr=False)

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
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        url = (self.admin_url if is_admin else self.url) + path
        return Call(method, url, body, {**authorization, **(headers or {})}, timeout)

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

    def is_healthy(self) -> bool:
        try:
            return self.get("/health", timeout=5).status == 200
        except UNREACHABLE:
            return False

    def inject(self, point: Point, action: Action, **rule: Any) -> None:
        """Add a fault rule; `rule` may hold request_id, probability, count and ms."""
        self.post("/faults", {"point": point, "action": action, **rule}).ok()

    def faults(self) -> list[Json]:
        """The rules, each with how often it has `fired`."""
        rules: list[Json] = self.get("/faults").ok().body["rules"]
        return rules

    @property
    def is_vllm(self) -> bool:
        """With kvrelay's connector, which is what has a side port."""
        return self.admin_url != self.url

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        """False once the process has ended. Another's process is taken to be running."""
        return self.launch is None or (self.process is not None and self.process.running)

    def log(self) -> str:
        file = self.launch and self.launch.log_file
        return file.read_text(errors="replace") if file and file.exists() else ""

    def start(self, *, env: Mapping[str, str] | None = None, **settings: Any) -> None:
        """Start the process and do not wait. `env` and `settings` hold for later starts too."""
        launch = self._launch
        launch.env.update(env or {})
        launch.config_file.write_text(yaml.safe_dump(msgspec.to_builtins(launch.config)))
        if settings:
            launch.config = load_config(launch.config_file, settings)
            return self.start()
        arguments = [self.role, "-c", str(launch.config_file), "--port", str(self.port)]
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        output = os.open(launch.log_file, flags, 0o644) if launch.log_file else os.dup(2)
        try:
            if launch.fork:
                main = "kvrelay.cli:main"
                self.process = launcher.fork(main, arguments, env=launch.env, output=output)
            else:
                argv = [sys.executable, "-m", "kvrelay", *arguments]
                self.process = launcher.execute(argv, env=launch.env, output=output)
        finally:
            os.close(output)

    def check_running(self) -> None:
        if not self.running:
            last_words = "\n".join(self.log().splitlines()[-20:])
            code = self._process.wait()
            raise KVRelayError(f"{self.name} exited with code {code}\n{last_words}".strip())

    def wait_healthy(self, timeout: float = START_TIMEOUT) -> None:
        def healthy() -> bool:
            self.check_running()
            return self.is_healthy()

        wait_until(healthy, f"{self.name} to be healthy", timeout)

    def wait_exit(self, timeout: float = 30) -> int:
        """The exit code, which is minus the signal if one ended the process."""
        code = self._process.wait(timeout)
        if code is None:
            raise TimeoutError(f"waited {timeout:g} s for {self.name} to exit")
        return code

    def signal(self, number: signal.Signals) -> None:
        self._process.signal(number)

    def terminate(self, timeout: float = 30) -> int:
        """SIGTERM, which drains it. Returns the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait_exit(timeout)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait_exit()

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def restart(self, *, env: Mapping[str, str] | None = None, **settings: Any) -> None:
        """Kill it if it is running, start it on the same port, and wait until it is healthy."""
        self.kill()
        self.start(env=env, **settings)
        self.wait_healthy()

    @property
    def _launch(self) -> Launch:
        if self.launch is None:
            raise KVRelayError(f"{self.name} was started elsewhere, so its process is out of reach")
        return self.launch

    @property
    def _process(self) -> launcher.Process:
        if self.process is None:
            raise KVRelayError(f"{self.name} has no process that was started here")
        return self.process
