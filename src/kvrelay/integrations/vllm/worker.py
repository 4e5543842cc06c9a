"""The connector in vLLM's workers. Transfers have a thread, so no engine step holds them up."""

import asyncio
import queue
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from kvrelay.core.config import Role, WorkerConfig, cluster_secret
from kvrelay.core.errors import TransferError
from kvrelay.core.ticket import Ticket
from kvrelay.http.server import Server
from kvrelay.http.sockets import advertised_host, listen
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.loan_desk import LoanDesk
from kvrelay.integrations.vllm.orders import AboutKV, Fetch, Lend, Order, Results, Step
from kvrelay.integrations.vllm.ranks import own_host
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.side_port import SidePort
from kvrelay.integrations.vllm.weights import Identity, digest
from kvrelay.transfer import Receiver, Sender, serve_rank
from kvrelay.transfer.blocking import LoopThread
from kvrelay.transfer.data.device import event_for
from kvrelay.transfer.lending import start_lending_sender
from kvrelay.transfer.protocol.ports import Event

# vLLM polls for a load with empty steps, and sleeps after each, so it would notice the end late.
# So an empty step waits for it, but no longer than a new request can afford to wait.
LOAD_WAIT_SECONDS = 0.005
_SHUTDOWN_SECONDS = 5

# For each role: rank 0's sockets to the other ranks, or another rank's one socket to rank 0.
Sockets = Mapping[Role, Sequence[socket.socket]]


class Follower:
    """A rank above 0, which moves its share as rank 0 says."""

    def __init__(self, config: WorkerConfig, cache: Cache, sockets: Sockets) -> None:
        self._cache, self._results = cache, Results()
        self._thread, transceiver = LoopThread(), config.cache_transceiver_config
        self._serving = [
            asyncio.run_coroutine_threadsafe(
                serve_rank(cache.pool, rank_0, config=transceiver, host=own_host(rank_0, config)),
                self._thread.loop,
            )
            for (rank_0,) in sockets.values()
        ]

    def begin_step(self, step: Step) -> None:
        """vLLM waits for every rank's word on a transfer, so this one leaves the last to rank 0."""
        for serving in self._serving:
            if serving.done():
                serving.result()  # raise what ended it, since rank 0 would wait for it in vain
        for order in step.orders:
            if isinstance(order, Lend):
                self._results.sent.add(order.key)
            elif isinstance(order, Fetch):
                self._cache.zero_tail(order.blocks, order.num_tokens)
                self._results.loaded.add(order.key)

    def end_step(self) -> Results:
        results, self._results = self._results, Results()
        return results

    def shutdown(self) -> None:
        with suppress(TimeoutError):  # they end when rank 0 does
            for serving in self._serving:
                serving.exception(_SHUTDOWN_SECONDS)
        self._thread.stop()


class Leader:
    """Rank 0, with a sender, a receiver or both. Its methods are for vLLM's thread.

    vLLM lends blocks, and on a consumer gives them out, only after the step that wrote them has
    returned. But a step returns before its drafter's kernels end, so transfers wait for an event
    behind that step. The other ranks of its stage cannot lag, as each layer ends in an all-reduce.
    """

    blank_ticket: Ticket | None = None
    _failure: Exception | None = None
    _outbound: Outbound | None = None
    _loan_desk: LoanDesk | None = None

    def __init__(
        self, settings: Settings, cache: Cache, identity: Identity, sockets: Sockets
    ) -> None:
        self._cache, self._weights = cache, identity.weights
        self._settings_digest = digest(sorted(identity.settings.items()))
        self._weight_changes, self._has_other_cache = 0, settings.has_other_cache
        self._fences: dict[int, Event | None] = {}  # behind each step, from the latest to return
        self._sent = queue.SimpleQueue[str]()
        self._loaded = queue.SimpleQueue[tuple[str, bool]]()
        self._loading: set[str] = set()
        self._is_alone = not settings.steps_with_others
        self._is_idle = self._has_just_loaded = False
        self._sides: list[Outbound | Inbound] = []
        self._started, self._thread = AsyncExitStack(), LoopThread()
        try:
            self._thread.run(self._start(settings, identity, sockets))
        except BaseException:
            self.shutdown()
            raise

    def begin_step(self, step: Step) -> None:
        if self._failure:  # vLLM would wait for ever for the orders that it has left undone
            raise self._failure
        self._follow_weights(step)
        fence = self._fence(step)
        if step.orders:
            self._thread.loop.call_soon_threadsafe(self._obey, step.orders, fence)
        for fetch in (order for order in step.orders if isinstance(order, Fetch)):
            self._cache.zero_tail(fetch.blocks, fetch.num_tokens)
            self._loading.add(fetch.key)
        self._side_port.begin_step(step.stats)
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

    async def _start(self, settings: Settings, identity: Identity, sockets: Sockets) -> None:
        config, cache, started = settings.config, self._cache, self._started
        listener = started.enter_context(listen(config, settings.side_port))
        server = Server(config)
        shared: dict[str, Any] = {
            "model": identity.model,
            "config": config.cache_transceiver_config,
            "host": config.hostname,
            "secret": cluster_secret(),
            "faults": server.faults,
        }
        if "ctx" in settings.roles:
            may_be_gen = "gen" in settings.roles and not shared["config"].control_port
            start = start_lending_sender if may_be_gen else Sender.start
            sender = await start(
                cache.pool,
                advertise=advertised_host(config),
                allow_insecure_bind=config.allow_insecure_bind,
                ranks=sockets["ctx"],
                **shared,
            )
            started.push_async_callback(sender.shutdown)
            self._outbound = Outbound(sender, cache, self._sent.put)
            self._sides.append(self._outbound)
            self.blank_ticket = self._outbound.blank_ticket
            self._loan_desk = LoanDesk(server, sender, shared["config"].timeout)
        if "gen" in settings.roles:
            receiver = await Receiver.start(cache.pool, ranks=sockets["gen"], **shared)
            started.push_async_callback(receiver.shutdown)
            self._sides.append(Inbound(receiver, cache, self._hand_back))
        self._side_port = SidePort(server, settings, self._sides, identity, cache)
        await server.start(listener)
        started.push_async_callback(server.stop)

    def _follow_weights(self, step: Step) -> None:
        is_empty = step.stats.cache_is_empty
        was_empty = step.cache_was_reset or (is_empty and not self._has_other_cache)
        self._weights.begin_step(
            is_paused=step.stats.is_paused, was_empty=was_empty, is_empty=is_empty
        )
        for order in step.orders:
            if isinstance(order, AboutKV):
                weights = self._weights.version_with(order.adapter)
                order.version = f"{weights} under {self._settings_digest}"
        if self._outbound and self._weights.changes != self._weight_changes:
            self._weight_changes = self._weights.changes
            self._thread.loop.call_soon_threadsafe(self._outbound.end_prefills)

    def _fence(self, step: Step) -> Event | None:
        """The step before this one has launched its last kernel, and this one none that matters."""
        self._fences[step.number - 1] = event_for(self._cache.pool)
        self._fences = {n: event for n, event in self._fences.items() if n >= step.returned}
        return self._fences[step.returned]

    def _obey(self, orders: list[Order], fence: Event | None) -> None:
        try:
            for order in orders:
                for side in self._sides:
                    side.obey(order, fence)
                if self._loan_desk:
                    self._loan_desk.obey(order)
        except Exception as error:
            self._failure = error

    def _hand_back(self, key: str, ok: bool) -> None:
        self._loaded.put((key, ok))
