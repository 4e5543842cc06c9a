"""A cluster of real processes on this host, or a handle on one that is already running."""

import signal
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec

from kvrelay.core.config import ClusterConfig, ScheduleStyle, TlsConfig, load_config
from kvrelay.core.config.load import amend_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.faults import Action, Point
from kvrelay.core.ticket import new_id
from kvrelay.launch.cluster import LocalCluster, Workers
from kvrelay.launch.engines import engine_of
from kvrelay.launch.running import find_cluster
from kvrelay.launch.server import wait_until
from kvrelay.testing.client import Json, Reply
from kvrelay.testing.models import default_model
from kvrelay.testing.server import Prompt, Server

_TEST_SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "num_threads": 1,
    "enable_fault_injection": True,
    "kv_cache_config": {"max_tokens": 8192, "poison_freed_blocks": True},
}


class Cluster(LocalCluster[Server]):
    """A coordinator and its workers. As a context manager it starts them, and always ends them.

    `settings` are those of the configuration file. Without a `config` file they apply over a tiny
    random model on the CPU, with fault injection on and freed blocks filled with NaN. Servers get
    free ports. With `fork=False`, and always on a GPU, each process is a fresh interpreter that
    runs the real command. `tls=True` gives them all a certificate of a throwaway authority.
    """

    def __init__(
        self,
        config: str | Path | ClusterConfig | None = None,
        *,
        ctx: Workers = 1,
        gen: Workers = 1,
        env: Mapping[str, str] | None = None,
        secure: bool = True,
        fork: bool = True,
        tls: bool | TlsConfig | Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if tls is True:
            from kvrelay.testing.certificates import Authority  # a coordinator's install lacks it

            self._certificates = tempfile.TemporaryDirectory("-kvrelay")
            tls = Authority().issue(Path(self._certificates.name))
        settings["tls"] = msgspec.to_builtins(tls or None)
        if config is None:
            config = load_config(None, _TEST_SETTINGS)
            shape = engine_of(amend_config(config, {"engine": settings.get("engine")})).tiny_model
            settings = {**settings, "model": str(settings.get("model") or default_model(**shape))}
        if isinstance(config, ClusterConfig):
            config = amend_config(config, settings)
        else:
            config = load_config(config, settings)
        super().__init__(Server, config, ctx=ctx, gen=gen, env=env, secure=secure, fork=fork)

    @classmethod
    def attach(
        cls,
        url: str,
        *,
        secret: str | None = None,
        key: str | None = None,
        tls: TlsConfig | None = None,
    ) -> Self:
        """A handle on a coordinator and its serving workers. The environment has the defaults."""
        self = cls.__new__(cls)
        self._resources = ExitStack()
        self.servers = find_cluster(Server, url, secret, key, tls).servers
        return self

    def complete(self, prompt: Prompt, **fields: Any) -> Reply:
        """A completion through the coordinator; see `Server.send`."""
        return self.coordinator.complete(prompt, **fields)

    def reference(self, prompt: Prompt, **fields: Any) -> Reply:
        """One worker's answer by itself, under a salt that leaves nothing for others to reuse.

        No SGLang server answers by itself, so there it is the cluster's.
        """
        is_sglang = self.ctx[0].has_side_port and self._engine() == "sglang"
        server = self.coordinator if is_sglang else self.ctx[0]
        return server.complete(prompt, **{**fields, "cache_salt": new_id()}).ok()

    def _engine(self) -> str:
        launch = self.coordinator.launch
        return launch.config.context_servers.engine if launch else self.members()[0]["engine"]

    def context_only(self, prompt: Prompt, on: Server | None = None, **fields: Any) -> Json:
        """Have a ctx prefill `prompt` and lease its blocks. Returns the ticket."""
        if (ctx := on or self.ctx[0]).has_side_port:
            leg = {**fields, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        else:
            leg = {**fields, "disaggregated_params": {"request_type": "context_only"}}
        return ctx.complete(prompt, **leg).ticket

    def generation_only(
        self, prompt: Prompt, ticket: Json, on: Server | None = None, **fields: Any
    ) -> Reply:
        if (gen := on or self.gen[0]).has_side_port:
            leg = {"kv_transfer_params": {"do_remote_prefill": True, "tickets": [ticket]}}
        else:
            leg = {"disaggregated_params": {**ticket, "request_type": "generation_only"}}
        return gen.complete(prompt, **leg, **fields)

    def inject(self, point: Point, action: Action, **rule: Any) -> None:
        """Add a fault rule to every server that has the point."""
        for server in self.servers_at(point):
            server.inject(point, action, **rule)

    def servers_at(self, point: Point) -> list[Server]:
        role = point.partition(".")[0]
        return [s for s in (self.workers if role == "events" else self._of(role)) if s.running]

    def fired(self, point: Point) -> int:
        """How often the rules at `point` have fired."""
        rules = (rule for server in self.servers_at(point) for rule in server.faults())
        return sum(rule["fired"] for rule in rules if rule["point"] == point)

    def clear_faults(self) -> None:
        for server in self.servers:
            if server.running:
                server.delete("/faults")

    def wait_clean(self, timeout: float = 30) -> None:
        """Wait until no running worker has an active block, a held block or a transfer."""
        workers = [worker for worker in self.workers if worker.running]
        try:
            wait_until(lambda: all(w.is_clean() for w in workers), timeout=timeout)
        except TimeoutError:
            stats = {worker.name: worker.stats() for worker in workers}
            raise AssertionError(f"not clean after {timeout:g} s: {stats}") from None

    def use_style(self, style: ScheduleStyle) -> None:
        """Restart the coordinator with this `schedule_style`, if it has another."""
        launch = self.coordinator.launch
        if launch is None or launch.config.schedule_style != style:
            self.coordinator.restart(schedule_style=style)
            self.wait_ready()

    def list_only(self, *workers: Server) -> None:
        """Make these all of their role in the coordinator's file, and send it SIGHUP."""
        if not (launch := self.coordinator.launch):
            raise KVRelayError("the coordinator was started elsewhere, so its file is out of reach")
        section = launch.config.section("ctx" if workers[0].role == "ctx" else "gen")
        section.urls = [worker.url.partition("://")[2] for worker in workers]
        side_ports = (worker.admin_url for worker in workers if worker.has_side_port)
        section.admin_urls = [url.partition("://")[2] for url in side_ports]
        launch.write_config()
        self.coordinator.signal(signal.SIGHUP)

    def reset(self) -> None:
        """Undo all faults, so that the next test can share this cluster."""
        for server in self.servers:
            if server.process:
                server.thaw()
        self.clear_faults()
        for worker in self.workers:
            if worker.process and worker.running:
                worker.delete("/drain")
        self.start()
        self.wait_clean()
