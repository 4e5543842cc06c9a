"""A worker's parts, joined: how they start, what they report, and the order in which they stop."""

import asyncio
import logging
import math
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.builtin.cache.log import as_event
from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.pool import transfer_pool
from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.engine.sequence import SequenceKind
from kvrelay.builtin.model.batch import Batch
from kvrelay.builtin.model.runner import Runner
from kvrelay.builtin.openai.completions import Completions, Emit
from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.builtin.worker.events.service import publisher_offset, serve_foreign_events
from kvrelay.builtin.worker.generate import Generator, ModelLimits
from kvrelay.builtin.worker.handoff import Arrivals, Prefills
from kvrelay.builtin.worker.loans import Borrower, Lender
from kvrelay.builtin.worker.metrics import RequestMetrics
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.events import Load, Snapshot
from kvrelay.core.sampling import SampledToken
from kvrelay.core.tasks import callback_errors_to, cancel, spawn
from kvrelay.core.urls import server_url
from kvrelay.discovery.etcd import stay_registered
from kvrelay.http.server import HttpServer, json_response
from kvrelay.http.sockets import address, advertised_host, max_open_legs
from kvrelay.node.admin import AdminRoutes
from kvrelay.node.engine import Abilities, Activity, EngineCounts, Identity
from kvrelay.node.node import Node
from kvrelay.node.steps import StepShape, TimedStep

log = logging.getLogger(__name__)

OnModelThread = Callable[..., Awaitable[Any]]

_DRAIN_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 5


class BuiltinWorker:
    def __init__(
        self,
        cluster: ClusterConfig,
        abilities: Abilities,
        tokenizer: Tokenizer,
        runner: Runner,
        on_model_thread: OnModelThread,
    ) -> None:
        """It owns `runner` from here on."""
        self._cluster, self._role, self._config = cluster, abilities.roles[0], abilities.config
        self._tokenizer, self._runner = tokenizer, runner
        self._on_model_thread = on_model_thread
        self._server = HttpServer(self._config)
        self._metrics = RequestMetrics(self._server.registry)
        # Slow readers have left the queue and the batch, but still hold their output.
        self._capacity, self._capacity_limit = max_open_legs(self._config)
        self._started = AsyncExitStack()
        self.failure: asyncio.Future[KVRelayError] = asyncio.get_running_loop().create_future()
        self._blocks = BlockManager(
            runner.layout,
            runner.pool.size,
            self._config.kv_cache_config,
            max_chunk=self._config.max_num_tokens,
        )
        self._scheduler = Scheduler(self._blocks, self._config, self._server.faults)
        self._engine = Engine(self._scheduler, self._run_step, self.failure.set_result)
        abilities = replace(abilities, max_seq_len=runner.max_seq_len, max_legs=self._capacity)
        self._node = Node(abilities, Identity(runner.fingerprint), transfer_pool(runner.pool), self)

    async def start(self, listener: socket.socket) -> None:
        """Each part is stopped by `shutdown` before those that it stands on."""
        config, runner, node, started = self._config, self._runner, self._node, self._started
        port = listener.getsockname()[1]
        started.enter_context(callback_errors_to(self._engine.fail))
        started.push_async_callback(node.shutdown)
        await node.start(runner.rank_sockets, self._server.faults)
        self._blocks.log.listeners.append(lambda change: node.events.publish(as_event(change)))
        group, offset = self._blocks.logged_group, publisher_offset(self._cluster, self._role, port)
        publisher = serve_foreign_events(self._server, group, config, runner.max_seq_len, offset)
        if publisher:
            started.push_async_callback(publisher.shutdown)

        self._generator = self._make_generator()
        self._add_routes()
        await self._server.start(listener)
        started.push_async_callback(self._server.stop)
        started.callback(node.events.close)
        # Also before the server, so that a request which waits on a peer still gets its error.
        started.push_async_callback(node.shutdown)

        if membership := self._cluster.disagg_cluster:
            url = address(advertised_host(config), port)
            started.push_async_callback(cancel, spawn(stay_registered(membership, self._role, url)))
        log.info(
            "serving %s on %s, with room for %d tokens",
            config.model,
            server_url(address(config.hostname, port), secure=bool(config.tls)),
            max(runner.pool.size.blocks) * runner.layout.tokens_per_block,
        )
        if self._capacity < config.max_batch_size + config.max_queue_size:
            log.warning("taking %d requests at most, as %s", self._capacity, self._capacity_limit)

    async def retire(self) -> None:
        """Take nothing new, and wait up to `drain_timeout_ms` for all streams and transfers."""
        self._node.retire()
        try:
            async with asyncio.timeout(self._config.drain_timeout_ms / 1000):
                while any(self._node.work_left().values()):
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

    async def _run_step(self, batch: Batch) -> list[SampledToken]:
        began = monotonic()
        sampled: list[SampledToken] = await self._on_model_thread(self._runner.run, batch)
        shape = StepShape.of((row.position, len(row.tokens)) for row in batch.rows)
        self._node.steps.add(TimedStep(monotonic() - began, shape), monotonic())
        return sampled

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
        engine, outbound, inbound = self._engine, self._node.outbound, self._node.inbound
        can = self._node.abilities
        return Generator(
            self._config,
            ModelLimits(runner.max_seq_len, runner.vocab_size, eos),
            self._tokenizer,
            engine,
            Prefills(engine, outbound) if outbound and "ctx" in can.roles else None,
            Arrivals(engine, inbound) if inbound and "gen" in can.roles else None,
            self._metrics,
            runner.sampling_defaults,
            Borrower(engine, inbound) if inbound and can.borrows else None,
        )

    def _add_routes(self) -> None:
        server = self._server
        self._completions = Completions(
            server,
            self._generate,
            partial(self._tokenizer.encode, max_seq_len=self._runner.max_seq_len),
            max_open=self._capacity,
            limit_name=self._capacity_limit,
            on_skipped=self._generator.refuse,
        )
        server.route("POST", "/reset_prefix_cache", self._reset_cache)
        admin = AdminRoutes(server, self._node)
        if self._node.abilities.lends and (outbound := self._node.outbound):
            lender = Lender(self._engine, outbound, self._role, self._borrowers_block_size)
            admin.take_loan_requests(lender.lend)
        if borrower := self._generator.borrower:
            admin.take_borrowings(borrower.borrow)

    def _borrowers_block_size(self) -> int:
        """A ctx's. While this worker drains, those that take its streams over borrow too."""
        size = self._cluster.context_servers.kv_cache_config.tokens_per_block
        own = self._config.kv_cache_config.tokens_per_block
        return math.lcm(size, own) if self._node.is_draining else size

    async def _generate(self, job: Job, emit: Emit) -> None:
        with self._metrics.outcome():
            if self._node.is_draining:
                raise Unavailable("the worker is draining")
            await self._generator.generate(job, emit)

    async def _reset_cache(self, http: web.Request) -> web.Response:
        forgotten = self._blocks.counts().cached
        self._blocks.reset()
        return json_response({"freed_blocks": forgotten})

    # For the node.

    def activity(self) -> Activity:
        sequences = self._scheduler.sequences
        tokens = sum(
            s.num_pending if s.kind is SequenceKind.CONTEXT else len(s.tokens) for s in sequences
        )
        return Activity(
            load=Load(len(sequences), tokens),
            waiting=len(self._scheduler.waiting),
            pool_tokens=self._blocks.max_tokens,
            open_requests=self._completions.open,
            stalled_for=self._engine.stalled_for,
            failure=str(self.failure.result()) if self.failure.done() else None,
        )

    def counts(self) -> EngineCounts:
        scheduler = self._scheduler
        return EngineCounts(
            blocks=msgspec.to_builtins(self._blocks.counts()),
            tokens=msgspec.to_builtins(scheduler.tokens),
            sequences={
                "waiting": len(scheduler.waiting),
                "receiving": len(scheduler.receiving),
                "running": len(scheduler.running),
            },
            preemptions=scheduler.preemptions,
            is_blocked=scheduler.is_blocked,
        )

    def cached(self) -> Snapshot:
        return self._blocks.snapshot()
