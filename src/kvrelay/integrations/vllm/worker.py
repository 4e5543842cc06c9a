"""The connector in vLLM's workers. Transfers have a thread, so no engine step holds them up."""

import asyncio
import queue
import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from kvrelay.api import Server, listen
from kvrelay.api.sockets import advertised_host
from kvrelay.core.config import WorkerConfig, cluster_secret
from kvrelay.core.errors import TransferError
from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.orders import Abandon, Fetch, Lend, SchedulerStats, Step
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.side_port import SidePort
from kvrelay.transfer import Receiver, Sender, serve_rank
from kvrelay.transfer.blocking import LoopThread
from kvrelay.transfer.data.device import event_for
from kvrelay.transfer.protocol.ports import Event

# vLLM polls for a load with empty steps, which take the GIL from the copy and notice its end late.
# So an empty step waits for it, but no longer than a new request can afford to wait.
LOAD_WAIT_SECONDS = 0.01
_SHUTDOWN_SECONDS = 5


class Follower:
    """A rank above 0, which moves its heads as rank 0 says and tells vLLM nothing."""

    def __init__(self, config: WorkerConfig, cache: Cache, rank_0: socket.socket) -> None:
        self._thread = LoopThread()
        transceiver = config.cache_transceiver_config
        serving = serve_rank(cache.pool, rank_0, config=transceiver, host=config.hostname)
        self._serving = asyncio.run_coroutine_threadsafe(serving, self._thread.loop)

    def check(self) -> None:
        """Raise what ended it, since rank 0 would wait for it in vain."""
        if self._serving.done():
            self._serving.result()

    def shutdown(self) -> None:
        with suppress(TimeoutError):  # it ends when rank 0 does
            self._serving.exception(_SHUTDOWN_SECONDS)
        self._thread.stop()


class Leader:
    """Rank 0. Its methods are for vLLM's thread."""

    blank_ticket: Ticket | None = None

    def __init__(
        self,
        settings: Settings,
        cache: Cache,
        model: str,
        total_blocks: int,
        ranks: Sequence[socket.socket] = (),
    ) -> None:
        self._handed_back = queue.SimpleQueue[tuple[str, bool]]()
        self._loading: set[str] = set()
        self._may_wait = False
        self._pool, self._started = cache.pool, AsyncExitStack()
        self._prefilling: list[str] = []  # in the step that is running
        self._written: dict[str, Event | None] = {}  # behind each prompt's latest step
        self._thread = LoopThread()
        try:
            self._thread.run(self._start(settings, cache, f"{model} as {cache.format}", ranks))
        except BaseException:
            self.shutdown()
            raise
        unused = {"total": total_blocks, "free": total_blocks, "cached": 0, "active": 0, "held": 0}
        self._side_port.scheduler = SchedulerStats(unused, {"prefilled": 0, "generated": 0})

    def begin_step(self, step: Step) -> None:
        self._side_port.scheduler, self._side_port.step_began = step.stats, time.monotonic()
        self._may_wait, self._prefilling = step.is_empty, step.prefilling
        for order in step.orders:
            event = None
            if isinstance(order, Fetch):  # a step that is still running may write to its blocks
                self._loading.add(order.key)
                event = event_for(self._pool)
            elif isinstance(order, Lend | Abandon):
                event = self._written.pop(order.key, None)
            self._thread.loop.call_soon_threadsafe(self._handoff.obey, order, event)

    def end_step(self) -> dict[str, bool]:
        """The requests whose blocks are vLLM's again, each with whether its transfer served it."""
        self._side_port.step_began = None
        if self._prefilling:
            self._written |= dict.fromkeys(self._prefilling, event_for(self._pool))
        wait = self._may_wait and bool(self._loading)
        results: dict[str, bool] = {}
        with suppress(queue.Empty):
            while True:
                key, ok = self._handed_back.get(wait and not results, LOAD_WAIT_SECONDS)
                results[key] = ok
        self._loading -= results.keys()
        return results

    def shutdown(self) -> None:
        with suppress(TimeoutError, TransferError):  # the latter, if it has been shut down before
            self._thread.run(self._started.aclose(), _SHUTDOWN_SECONDS)
        self._thread.stop()

    async def _start(
        self, settings: Settings, cache: Cache, model: str, ranks: Sequence[socket.socket]
    ) -> None:
        config, started = settings.config, self._started
        listener = started.enter_context(listen(config, settings.side_port))
        server = Server(config)
        shared: dict[str, Any] = {
            "model": model,
            "config": config.cache_transceiver_config,
            "host": config.hostname,
            "secret": cluster_secret(),
            "faults": server.faults,
            "ranks": ranks,
        }
        self._handoff: Outbound | Inbound
        if settings.role == "ctx":
            sender = await Sender.start(cache.pool, advertise=advertised_host(config), **shared)
            self._handoff = Outbound(sender, cache, self._hand_back)
            self.blank_ticket = sender.ticket_for("blank")
        else:
            receiver = await Receiver.start(cache.pool, **shared)
            self._handoff = Inbound(receiver, cache, self._hand_back)
        started.push_async_callback(self._handoff.transceiver.shutdown)
        self._side_port = SidePort(server, settings, self._handoff, model, cache.pool.layout)
        await server.start(listener)
        started.push_async_callback(server.stop)

    def _hand_back(self, key: str, ok: bool) -> None:
        self._handed_back.put((key, ok))
