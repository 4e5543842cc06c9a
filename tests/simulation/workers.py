"""Workers for the virtual world: all real, from the job down to the pool, but for the model."""

import asyncio
from functools import partial

import msgspec
from prometheus_client import CollectorRegistry

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.pool import KVPool, transfer_pool
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.builtin.worker.generate import Generator, ModelLimits
from kvrelay.builtin.worker.handoff import Arrivals, Prefills
from kvrelay.builtin.worker.metrics import RequestMetrics
from kvrelay.core.config import WorkerConfig
from kvrelay.core.faults import Faults
from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.core.sampling import SampledToken
from kvrelay.node.handoff import Inbound, Outbound
from tests.builtin.cache.managers import check_blocks
from tests.transfer.simulation import Node, VirtualClock, World

VOCABULARY = 251
T, MAX_LEASE, QUEUE_TIMEOUT = 1.0, 4.0, 6.0


def kv_of(previous, token):
    """The toy model. A token's KV depends on all before it, and a pick on all KV in reach."""
    return (previous * 31 + token + 1) % 65521


def pick(reach):
    return int(sum(reach)) % VOCABULARY


def reference(prompt, max_tokens, windows):
    tokens, kv = list(prompt), [0]
    while len(tokens) < len(prompt) + max_tokens:
        for token in tokens[len(kv) - 1 :]:
            kv.append(kv_of(kv[-1], token))
        tokens.append(pick(value for window in windows for value in kv[-(window or len(kv)) :]))
    return tokens[len(prompt) :]


class VirtualLoop(VirtualClock):
    """A clock that can also run tasks."""

    def __init__(self):
        super().__init__()
        self.unhandled, self.tasks = [], []

    def create_task(self, coroutine, **options):
        self.tasks.append(asyncio.Task(coroutine, loop=self))
        return self.tasks[-1]

    def call_exception_handler(self, context):
        self.unhandled.append(context)

    def advance(self, seconds=0.0):
        self.inside(super().advance, seconds)

    def inside(self, function, *args):
        asyncio._set_running_loop(self)
        try:
            return function(*args)
        finally:
            asyncio._set_running_loop(None)


class LoopWorld(World):
    def _node(self, pools):
        node = Node(self, pools)
        node.clock = VirtualLoop()
        node.clock.now = self.now
        self.nodes.append(node)
        return node


class RecordingScheduler(Scheduler):
    """Remembers sequences that have left its queues, as they may still hold blocks."""

    def __init__(self, *args):
        super().__init__(*args)
        self.seen = []

    def add(self, sequence, now):
        super().add(sequence, now)
        self.seen.append(sequence)


class Worker:
    def __init__(
        self, world, role, windows, block_size, pool_tokens, recompute=False, link="one host"
    ):
        settings = {
            "max_num_tokens": 7,
            "max_batch_size": 4,
            "max_queue_size": 6,
            "kv_cache_config": {"poison_freed_blocks": True},
            "cache_transceiver_config": {
                "kv_transfer_timeout_ms": int(T * 1000),
                "max_lease_ms": int(MAX_LEASE * 1000),
                "queue_timeout_ms": int(QUEUE_TIMEOUT * 1000),
                "kv_load_failure_policy": "recompute" if recompute else "fail",
            },
        }
        config = msgspec.convert(settings, WorkerConfig)
        groups = tuple(GroupLayout(1, 1, 4, window=window) for window in windows)
        self.role, self.layout = role, KVLayout("float32", block_size, groups)
        size = PoolSize((pool_tokens // block_size,) * len(groups), (3,) * len(groups))
        self.pool = KVPool(self.layout, size, [1] * len(groups), "cpu")
        self.faults = Faults()
        start = world.sender if role == "ctx" else partial(world.receiver, link=link)
        self.node = start(
            transfer_pool(self.pool), config=config.cache_transceiver_config, faults=self.faults
        )
        self.loop, self.side = self.node.clock, self.node.side
        self.blocks = BlockManager(self.layout, size, config.kv_cache_config, max_chunk=7)
        self.scheduler = RecordingScheduler(self.blocks, config, self.faults)
        self.step = None
        self.engine = self.loop.inside(
            Engine, self.scheduler, self._begin_step, self.loop.unhandled.append, self.loop.time
        )
        self.transfers = (Outbound if role == "ctx" else Inbound)(self.side)
        prefills = Prefills(self.engine, self.transfers) if role == "ctx" else None
        arrivals = Arrivals(self.engine, self.transfers) if role == "gen" else None
        limits, metrics = (
            ModelLimits(64, VOCABULARY, frozenset()),
            RequestMetrics(CollectorRegistry()),
        )
        self.generator = Generator(
            config, limits, Tokenizer(), self.engine, prefills, arrivals, metrics
        )

    def _begin_step(self, batch):
        assert self.step is None
        self.step = batch, self.loop.create_future()
        return self.step[1]

    def finish_step(self):
        """All of a step happens at its last moment, when an early free would do most harm."""
        (batch, result), self.step = self.step, None
        self.pool.apply(batch.ops)
        picks = [(row, self._compute(row)) for row in batch.rows]
        result.set_result([SampledToken(token) for row, token in picks if row.sample])

    def _compute(self, row):
        size, reach, end = self.layout.tokens_per_block, [], row.position + len(row.tokens)
        for group, tensor, table in zip(
            self.layout.groups, self.pool.tensors, row.tables, strict=True
        ):
            memory = tensor.numpy()

            def slot(position, memory=memory, table=table):
                assert position >= table.start
                return memory[
                    table.blocks[(position - table.start) // size], ..., position % size, :
                ]

            for position, token in enumerate(row.tokens, row.position):
                slot(position)[:] = kv_of(slot(position - 1).max() if position else 0, token)
            reach += [slot(p).max() for p in range(group.first_needed(end - 1), end)]
        return pick(map(int, reach))  # raises at a NaN

    def check(self):
        """What must hold after every event."""
        assert not self.loop.unhandled
        check_blocks(self.blocks)
        holders = self.scheduler.seen = [
            s for s in self.scheduler.seen if s.allocation or s in self.scheduler.waiting
        ]
        owned = set().union(*(blocks_in(s.tables) for s in holders if s.allocation))
        lent = set().union(*(blocks_in(s.tables) for s in holders if s.lent))
        counts = self.blocks.counts()
        assert counts.total == counts.free + counts.cached + counts.active + counts.held
        assert counts.active + counts.held == len(owned), "a block has no owner"
        assert owned or self.step or not self.scheduler.waiting, "the queue waits for nothing"

        writable = self.node.ranks[0].writable_blocks()
        assert writable <= lent, "a receive can write to blocks that were taken back"
        if self.step:
            in_step = set().union(*(blocks_in(row.tables) for row in self.step[0].rows))
            assert in_step <= owned, "a running step's blocks were freed"
            assert not in_step & writable
        if self.role == "ctx":
            for lease in self.side.leases.values():
                assert blocks_in(lease.tables) <= lent, "a leased block was taken"
                assert self.loop.now - lease.born <= MAX_LEASE + 1e-6

    def is_clean(self):
        counts = self.blocks.counts()
        return not (
            counts.active or counts.held or self.side.stats.in_flight or self.side.transfers()
        )

    def end(self):
        """Give back what a process's exit would."""
        for task in self.loop.tasks:
            task.cancel()
        self.loop.advance()
        for sequence in self.scheduler.seen:
            if sequence.allocation:
                sequence.allocation.spans.clear()
        self.pool.shutdown()


def blocks_in(tables):
    return {(group, int(block)) for group, table in enumerate(tables) for block in table.blocks}
