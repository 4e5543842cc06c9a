"""The connector in vLLM's workers. Transfers have a thread, so no engine step holds them up."""

import asyncio
import queue
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from kvrelay.api import Server, listen
from kvrelay.api.sockets import advertised_host
from kvrelay.core.config import Role, WorkerConfig, cluster_secret
from kvrelay.core.errors import TransferError
from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.loan_desk import LoanDesk
from kvrelay.integrations.vllm.orders import Fetch, Order, Results, SchedulerStats, Step
from kvrelay.integrations.vllm.ranks import own_host
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.side_port import SidePort
from kvrelay.transfer import Receiver, Sender, serve_rank
from kvrelay.transfer.blocking import LoopThread
from kvrelay.transfer.lending import start_lending_sender

# vLLM polls for a load with empty steps, and sleeps after each, so it would notice the end late.
# So an empty step waits for it, but no longer than a new request can afford to wait.
LOAD_WAIT_SECONDS = 0.005
_SHUTDOWN_SECONDS = 5

# For each role: rank 0's sockets to the other ranks, or another rank's one socket to rank 0.
Sockets = Mapping[Role, Sequence[socket.socket]]


class Follower:
    """A rank above 0, which moves its share as rank 0 says and tells vLLM nothing."""

    def __init__(self, config: WorkerConfig, cache: Cache, sockets: Sockets) -> None:
        self._thread, transceiver = LoopThread(), config.cache_transceiver_config
        self._serving = [
            asyncio.run_coroutine_threadsafe(
                serve_rank(cache.pool, rank_0, config=transceiver, host=own_host(rank_0, config)),
                self._thread.loop,
            )
            for (rank_0,) in sockets.values()
        ]

    def check(self) -> None:
        """Raise what ended it, since rank 0 would wait for it in vain."""
        for serving in self._serving:
            if serving.done():
                serving.result()

    def shutdown(self) -> None:
        with suppress(TimeoutError):  # they end when rank 0 does
            for serving in self._serving:
                serving.exception(_SHUTDOWN_SECONDS)
        self._thread.stop()


class Leader:
    """Rank 0, with a sender, a receiver or both. Its methods are for vLLM's thread.

    No transfer waits for a kernel. vLLM lends blocks only after the step that wrote them has
    returned, and on a consumer it gives out no block that a step in flight can still write.
    """

    blank_ticket: Ticket | None = None
    _loan_desk: LoanDesk | None = None

    def __init__(
        self, settings: Settings, cache: Cache, model: str, total_blocks: int, sockets: Sockets
    ) -> None:
        self._sent = queue.SimpleQueue[str]()
        self._loaded = queue.SimpleQueue[tuple[str, bool]]()
        self._loading: set[str] = set()
        self._is_alone = not settings.steps_with_others
        self._is_idle = self._has_just_loaded = False
        self._sides: list[Outbound | Inbound] = []
        self._started, self._thread = AsyncExitStack(), LoopThread()
        try:
            self._thread.run(self._start(settings, cache, f"{model} as {cache.format}", sockets))
        except BaseException:
            self.shutdown()
            raise
        unused = {"total": total_blocks, "free": total_blocks, "cached": 0, "active": 0, "held": 0}
        self._side_port.scheduler = SchedulerStats(unused, {"prefilled": 0, "generated": 0})

    def begin_step(self, step: Step) -> None:
        if step.orders:
            self._thread.loop.call_soon_threadsafe(self._obey, step.orders)
            self._loading.update(order.key for order in step.orders if isinstance(order, Fetch))
        self._side_port.scheduler, self._side_port.step_began = step.stats, time.monotonic()
        self._is_idle = step.is_empty

    def end_step(self) -> Results:
        self._side_port.step_began, results = None, Results()
        # vLLM reads a step's results only after the next has run, so that one must not wait.
        wait = self._is_idle and self._is_alone and self._loading and not self._has_just_loaded
        with suppress(queue.Empty):
            while True:
                key, ok = self._loaded.get(bool(wait and not results.loaded), LOAD_WAIT_SECONDS)
                results.loaded.add(key)
                if not ok:
                    results.failed.add(key)
        while not self._sent.empty():
            results.sent.add(self._sent.get())
        self._loading -= results.loaded
        self._has_just_loaded = bool(results.loaded)
        return results

    def shutdown(self) -> None:
        with suppress(TimeoutError, TransferError):  # the latter, if it has been shut down before
            self._thread.run(self._started.aclose(), _SHUTDOWN_SECONDS)
        self._thread.stop()

    async def _start(self, settings: Settings, cache: Cache, model: str, sockets: Sockets) -> None:
        config, started = settings.config, self._started
        listener = started.enter_context(listen(config, settings.side_port))
        server = Server(config)
        shared: dict[str, Any] = {
            "model": model,
            "config": config.cache_transceiver_config,
            "host": config.hostname,
            "secret": cluster_secret(),
            "faults": server.faults,
        }
        if "ctx" in settings.roles:
            name = advertised_host(config)
            may_be_gen = "gen" in settings.roles and not shared["config"].control_port
            start = start_lending_sender if may_be_gen else Sender.start
            sender = await start(cache.pool, advertise=name, ranks=sockets["ctx"], **shared)
            started.push_async_callback(sender.shutdown)
            self._sides.append(outbound := Outbound(sender, cache, self._sent.put))
            self.blank_ticket = outbound.blank_ticket
            self._loan_desk = LoanDesk(server, sender, shared["config"].timeout)
        if "gen" in settings.roles:
            receiver = await Receiver.start(cache.pool, ranks=sockets["gen"], **shared)
            started.push_async_callback(receiver.shutdown)
            self._sides.append(Inbound(receiver, cache, self._hand_back))
        self._side_port = SidePort(server, settings, self._sides, model, cache.pool.layout)
        await server.start(listener)
        started.push_async_callback(server.stop)

    def _obey(self, orders: list[Order]) -> None:
        for order in orders:
            for side in self._sides:
                side.obey(order)
            if self._loan_desk:
                self._loan_desk.obey(order)

    def _hand_back(self, key: str, ok: bool) -> None:
        self._loaded.put((key, ok))
