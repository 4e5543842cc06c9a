"""The process of one coordinator or worker, and how code with no event loop asks after it."""

import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from signal import Signals
from typing import Any, TypeVar

import msgspec
import urllib3
import yaml

from kvrelay.core.config import ClusterConfig
from kvrelay.core.config.load import amend_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.network import bearer
from kvrelay.core.urls import port_of
from kvrelay.http.known_servers import context_for
from kvrelay.launch import launcher

T = TypeVar("T")

START_TIMEOUT = 1800.0  # a model may have to be downloaded


@dataclass
class Launch:
    """How to start a server."""

    config: ClusterConfig
    config_file: Path
    log_file: Path | None  # None for this process's standard error
    env: dict[str, str]
    fork: bool

    def write_config(self) -> None:
        draft = self.config_file.with_suffix(".new")  # the server may be reading the last one
        draft.write_text(yaml.safe_dump(msgspec.to_builtins(self.config)))
        draft.replace(self.config_file)


@dataclass(eq=False)
class ServerProcess:
    """A server that was started elsewhere has no `launch`, and can only be asked how it is."""

    role: str  # "coordinator", "ctx" or "gen"
    name: str
    url: str
    admin_url: str  # where /stats, /transfers and /faults are
    secret: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    launch: Launch | None = field(default=None, repr=False)
    process: launcher.Process | None = field(default=None, repr=False)

    @property
    def port(self) -> int:
        return port_of(self.url)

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
        launch.config = amend_config(launch.config, settings)
        launch.write_config()
        arguments = [self.role, "-c", str(launch.config_file), "--port", str(self.port)]
        with launch.log_file.open("a") if launch.log_file else nullcontext(sys.stderr) as log:
            if launch.fork:
                main = "kvrelay.cli:main"
                self.process = launcher.fork(main, arguments, env=launch.env, output=log.fileno())
            else:
                argv = [sys.executable, "-m", "kvrelay", *arguments]
                self.process = launcher.execute(argv, env=launch.env, output=log.fileno())

    def check_running(self) -> None:
        if not self.running:
            code, words = self._process.wait(), last_words(self.log())
            raise KVRelayError(f"{self.name} exited with code {code}\n{words}".strip())

    def is_healthy(self) -> bool:
        try:
            return get(f"{self.url}/health", self.secret, timeout=5).status == 200
        except ConnectionError:
            return False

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

    def signal(self, number: Signals) -> None:
        self._process.signal(number)

    def terminate(self, timeout: float = 30) -> int:
        """SIGTERM, which drains it. Returns the exit code."""
        self.signal(Signals.SIGTERM)
        return self.wait_exit(timeout)

    def kill(self) -> None:
        self.signal(Signals.SIGKILL)
        self.wait_exit()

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


def get(url: str, key: str | None, timeout: float) -> urllib3.BaseHTTPResponse:
    return call("GET", url, key, timeout)


def call(method: str, url: str, key: str | None, timeout: float) -> urllib3.BaseHTTPResponse:
    """Raises ConnectionError if the server is dead or silent."""
    headers = bearer(key) | {"Connection": "close"}  # an idle one would outlive its server
    pool = urllib3.PoolManager()
    if context := context_for(url):  # a member's, which checks names by itself
        pool = urllib3.PoolManager(ssl_context=context, assert_hostname=False)
    try:
        return pool.request(method, url, headers=headers, timeout=timeout, retries=False)
    except urllib3.exceptions.HTTPError as error:
        raise ConnectionError(error.__cause__ or error) from None


def get_json(url: str, key: str | None) -> Any:
    response = get(url, key, timeout=60)
    if response.status != 200:
        answer = response.data.decode(errors="replace")
        raise KVRelayError(f"{url} answers {response.status}: {answer}")
    return response.json()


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


def last_words(log: str) -> str:
    """Also the errors shortly before them: vLLM's last lines only say to "see root cause above"."""
    lines = log.splitlines()
    matches = (re.search(r"\b[\w.]*(Error|Exception): .*", line) for line in lines[-400:-20])
    errors = dict.fromkeys(match[0] for match in matches if match)
    return "\n".join([*errors, *lines[-20:]])
