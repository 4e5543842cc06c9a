"""A worker's parts, joined: how they start, what they report, and the order in which they stop."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Literal

import msgspec
from aiohttp import web

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.model.runner import Runner
from kvrelay.builtin.openai.completions import Completions, Emit
from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.builtin.worker.events.service import EventService, publisher_offset
from kvrelay.builtin.worker.generate import Generator, ModelLimits
from kvrelay.builtin.worker.handoff import Inbound, Outbound
from kvrelay.builtin.worker.loans import Borrower, Lender
from kvrelay.builtin.worker.metrics import RequestMetrics
from kvrelay.builtin.worker.stats import take_stats
from kvrelay.builtin.worker.transceivers import Transceivers
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.events import Load, WorkerStatus
from kvrelay.core.stats import WorkerStats
from kvrelay.core.tasks import callback_errors_to, cancel, spawn
from kvrelay.core.ticket import PROTOCOL_VERSION
from kvrelay.discovery.etcd import stay_registered
from kvrelay.http.server import Server, json_response
from kvrelay.http.sockets import address, advertised_host, max_open_legs
from kvrelay.node.admin import route_loans, route_worker_admin
from kvrelay.transfer import Receiver, Sender

log = logging.getLogger(__name__)

OnModelThread = Callable[..., Awaitable[Any]]

_DRAIN_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 5


class Worker:
    _handoff: Outbound | Inbound

    def __init__(
        self,
        cluster: ClusterConfig,
        role: Role,
        tokenizer: Tokenizer,
        runner: Runner,
        on_model_thread: OnModelThread,
    ) -> None:
        """It owns `runner` from here on."""
        self._cluster, self._role, self._config = cluster, role, cluster.section(role)
        self._tokenizer, self._runner = tokenizer, runner
        self._on_model_thread = on_model_thread
        self._server = Server(self._config)
        self._metrics = RequestMetrics(self._server.registry)
        # Slow readers have left the queue and the batch, but still hold their output.
        self._capacity, self._capacity_limit = max_open_legs(self._config)
        self._started = AsyncExitStack()
        self._draining = self._retiring = False
        self.failure: asyncio.Future[KVRelayError] = asyncio.get_running_loop().create_future()
        blocks = BlockManager(
            runner.layout,
            runner.pool.size,
            self._config.kv_cache_config,
            max_chunk=self._config.max_num_tokens,
        )
        self._scheduler = Scheduler(blocks, self._config, self._server.faults)
        run = partial(on_model_thread, runner.run)
        self._engine = Engine(self._scheduler, run, self.failure.set_result)

    async def start(self, listener: socket.socket) -> None:
        """Each part is stopped by `shutdown` before those that it stands on."""
        config, runner, port = self._config, self._runner, listener.getsockname()[1]
        host = advertised_host(config)
        self._started.enter_context(callback_errors_to(self._engine.fail))
        self._transceivers = await Transceivers.start(
            self._role, config, runner, self._server.faults, host, self._cluster.pulls_prefixes
        )
        self._started.push_async_callback(self._transceivers.shutdown)
        side, engine = self._transceivers.for_handoffs, self._engine
        self._handoff = (
            Outbound(engine, side) if isinstance(side, Sender) else Inbound(engine, side)
        )

        self._generator = self._make_generator()
        self._events = EventService(
            self._scheduler.blocks,
            config.kv_cache_config,
            epoch=side.epoch,
            status=self._status,
            faults=self._server.faults,
            max_seq_len=runner.max_seq_len,
            hostname=config.hostname,
            port_offset=publisher_offset(self._cluster, self._role, port),
        )
        self._add_routes()
        await self._events.start()
        await self._server.start(listener)
        self._started.push_async_callback(self._server.stop)
        self._started.push_async_callback(self._events.shutdown)
        # Also before the server, so that a request which waits on a peer still gets its error.
        self._started.push_async_callback(self._transceivers.shutdown)

        if membership := self._cluster.disagg_cluster:
            task = spawn(stay_registered(membership, self._role, address(host, port)))
            self._started.push_async_callback(cancel, task)
        log.info(
            "serving %s on http://%s, with room for %d tokens",
            config.model,
            address(config.hostname, port),
            max(runner.pool.size.blocks) * runner.layout.tokens_per_block,
        )
        if self._capacity < config.max_batch_size + config.max_queue_size:
            log.warning("taking %d requests at most, as %s", self._capacity, self._capacity_limit)

    async def retire(self) -> None:
        """Take nothing new, and wait up to `drain_timeout_ms` for all streams and transfers."""
        self._retiring = True
        self._set_draining(True)
        try:
            async with asyncio.timeout(self._config.drain_timeout_ms / 1000):
                while self._completions.open or self._transceivers.stats.in_flight:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
        except TimeoutError:
            log.warning("drain_timeout_ms has passed: ending %d requests", self._completions.open)

    async def shutdown(self) -> bool:
        """Repeatable. False if a step will not end, in which case the pool cannot be freed."""
        self._engine.stop(Unavailable("the worker is shutting down"))
        await self._started.aclose()
        if not await self._engine.settle(_LAST_STEP_SECONDS):
            return False
        await self._on_model_thread(self._runner.shutdown)
        return True

    def _make_generator(self) -> Generator:
        runner, own = self._runner, self._tokenizer.eos_token_id
        eos = runner.eos_token_ids
        if own is not None and own < runner.vocab_size:
            eos |= {own}
        if changed := msgspec.to_builtins(runner.sampling_defaults):
            log.info(
                "requests default to generation_config.json's %s "
                "(use_generation_config: false turns that off)",
                ", ".join(f"{name}={value}" for name, value in changed.items()),
            )
        receiver = self._transceivers.for_loans
        return Generator(
            self._config,
            ModelLimits(runner.max_seq_len, runner.vocab_size, eos),
            self._tokenizer,
            self._engine,
            self._handoff,
            self._metrics,
            runner.sampling_defaults,
            Borrower(self._engine, receiver) if isinstance(receiver, Receiver) else None,
        )

    def _add_routes(self) -> None:
        server = self._server
        self._completions = Completions(
            server,
            self._generate,
            partial(self._tokenizer.encode, max_seq_len=self._runner.max_seq_len),
            accept_legs=True,
            max_open=self._capacity,
            limit_name=self._capacity_limit,
            on_skipped=self._generator.refuse,
        )
        route_worker_admin(
            server,
            stats=self._stats,
            transfers=self._transceivers.transfers,
            release=self._release,
            drain=self._drain,
        )
        if self._cluster.pulls_prefixes and (sender := self._transceivers.sender):
            their_size = self._cluster.context_servers.kv_cache_config.tokens_per_block
            lender = Lender(self._engine, sender, self._role, their_size)
            route_loans(server, lender.lend)  # also while it drains
        server.add_routes(self._events.routes())
        server.route("GET", "/health", self._get_health, "open")

    async def _generate(self, job: Job, emit: Emit) -> None:
        with self._metrics.outcome():
            if self._draining:
                raise Unavailable("the worker is draining")
            await self._generator.generate(job, emit)

    def _release(self, transfer_id: str) -> None:
        self._handoff.release(transfer_id)
        if side := self._transceivers.for_loans:
            side.release(transfer_id)

    def _set_draining(self, draining: bool) -> None:
        if draining != self._draining:
            log.info("draining" if draining else "back in rotation")
        self._draining = draining
        self._events.notify()

    def _ailment(self) -> str | None:
        if self.failure.done():
            return str(self.failure.result())
        if self._generator.is_stalled:
            return f"the engine has made no progress for {self._engine.stalled_for:.1f} s"
        if stuck := self._transceivers.stuck:
            total = sum(self._runner.pool.size.blocks)
            if 2 * stuck >= total or self._scheduler.is_blocked:
                return f"{stuck} of {total} blocks are stuck under transfers that will not end"
        return None

    def _state(self) -> Literal["serving", "draining", "unhealthy"]:
        return "unhealthy" if self._ailment() else "draining" if self._draining else "serving"

    def _status(self) -> WorkerStatus:
        sequences = self._scheduler.sequences
        tokens = sum(s.num_pending if self._role == "ctx" else len(s.tokens) for s in sequences)
        batch = min(self._config.max_batch_size, self._capacity)
        return WorkerStatus(
            role=self._role,
            state=self._state(),
            load=Load(len(sequences), tokens),
            protocol=PROTOCOL_VERSION,
            model=self._runner.fingerprint,
            layout=self._runner.layout,
            max_seq_len=self._runner.max_seq_len,
            max_batch_size=batch,
            max_queue_size=self._capacity - batch,
            waiting=len(self._scheduler.waiting),
            lends_prefixes=self._cluster.pulls_prefixes,
            borrows_prefixes=self._cluster.pulls_prefixes and self._role == "ctx",
        )

    def _stats(self) -> WorkerStats:
        return take_stats(self._role, self._state(), self._scheduler, self._transceivers)

    async def _get_health(self, http: web.Request) -> web.Response:
        if reason := self._ailment() or (self._draining and "the worker is draining"):
            raise Unavailable(reason)
        return json_response({"status": "ok"})

    def _drain(self, draining: bool) -> dict[str, object]:
        if self._retiring and not draining:
            raise Unavailable("the worker is shutting down")
        self._set_draining(draining)
        requests, transfers = self._completions.open, self._transceivers.stats.in_flight
        return {"state": self._state(), "requests": requests, "transfers": transfers}
