"""A worker without a model: each slot of its pool records which prefix's KV it holds."""

from dataclasses import dataclass

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.cache.log import as_event
from kvrelay.builtin.cache.ops import Offload, Onboard, Poison
from kvrelay.coordinator.routing.index.blocks import BlockIndex, Lookup
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.hashing import block_keys, key_of
from tests.builtin.cache.managers import check_blocks, manager_of

CHUNK = 3


@dataclass(eq=False)
class Sequence:
    allocation: Allocation
    tokens: list
    salt: str | None
    computed: int
    incoming: bool = False
    resample: bool = False

    def kv(self, position):
        return self.salt, *self.tokens[: position + 1]


class Worker:
    def __init__(self, windows, block, blocks, host_blocks, partial):
        config = {"poison_freed_blocks": True, "enable_partial_reuse": partial}
        self.manager = manager_of(blocks, host_blocks, windows, block, CHUNK, **config)
        self.block, self.groups = block, self.manager.layout.groups
        self.device, self.host, self.live = {}, {}, []
        self.index = BlockIndex(Directory())
        self.index.restart(block, self.manager.logged_group.layout.window)
        self.manager.log.listeners.append(lambda change: self.index.apply(as_event(change)))

    def reserve(self, tokens, salt, reuse=True):
        if len(tokens) > self.manager.max_tokens:
            return None
        allocation = self.manager.reserve(tokens, salt, reuse=reuse)
        return self._begin(allocation and Sequence(allocation, tokens, salt, allocation.num_cached))

    def reserve_incoming(self, tokens, salt, resample):
        if len(tokens) + 1 > self.manager.max_tokens:
            return None
        allocation = self.manager.reserve_incoming(tokens, salt, resample=resample)
        return self._begin(allocation and Sequence(allocation, tokens, salt, 0, True, resample))

    def _begin(self, sequence):
        self.live += [sequence] if sequence else []
        assert self.live, "what fits must run in an idle pool"
        return sequence

    def free(self, sequence):
        self.live.remove(sequence)
        self.manager.free(sequence.allocation)

    def slots(self, group, table, position):
        assert position >= table.start, "the table begins after a token that is needed"
        block = table.blocks[position // self.block - table.start // self.block]
        return self.device.setdefault((group, block), [None] * self.block)

    def reader(self, allocation):
        """How a transfer reads these blocks."""
        tables = allocation.tables
        return lambda group, at: self.slots(group, tables[group], at)[at % self.block]

    def receive(self, sequence, read=None):
        """As a transfer does, outside step order if it can. Without `read` the KV is made up."""
        if not self.manager.is_ready(sequence.allocation):
            self.apply_ops()
        for group, table in enumerate(sequence.allocation.missing):
            for block in table.blocks:
                self.device[group, block] = [None] * self.block
            for position in range(table.start, len(sequence.tokens)):
                assert not read or read(group, position) == sequence.kv(position)
                self.slots(group, table, position)[position % self.block] = sequence.kv(position)
        sequence.incoming, sequence.computed = False, len(sequence.tokens) - sequence.resample
        self.manager.unhold(sequence.allocation)
        self.manager.advance(sequence.allocation, sequence.tokens, sequence.computed)

    def step(self, sequence):
        """Compute its next tokens, and check all the KV that they attend to."""
        if sequence.incoming:
            return self.receive(sequence)
        if sequence.computed == len(sequence.tokens):
            if not self.manager.grow(sequence.allocation, sequence.computed + 1):
                assert len(self.live) > 1 or sequence.computed + 1 > self.manager.max_tokens
                return None
            sequence.tokens = [*sequence.tokens, sequence.tokens[-1]]
        self.apply_ops()
        stop = min(sequence.computed + CHUNK, len(sequence.tokens))
        for group, table in enumerate(sequence.allocation.tables):
            for position in range(self.groups[group].first_needed(sequence.computed), stop):
                slots, slot = self.slots(group, table, position), position % self.block
                if position >= sequence.computed:
                    block = table.blocks[(position - table.start) // self.block]
                    assert slots[slot] is None or self._owners(group, block) == 1
                    slots[slot] = sequence.kv(position)
                assert slots[slot] == sequence.kv(position)
        sequence.computed = stop
        return self.manager.advance(sequence.allocation, sequence.tokens, stop)

    def _owners(self, group, block):
        return sum(block in sequence.allocation.tables[group].blocks for sequence in self.live)

    def apply_ops(self):
        empty = [None] * self.block
        for op in self.manager.take_ops():
            if isinstance(op, Poison):
                self.device.update({(op.group, block): empty.copy() for block in op.blocks})
                continue
            read = self.host if isinstance(op, Onboard) else self.device
            write = self.host if isinstance(op, Offload) else self.device
            for source, target in zip(op.sources, op.targets, strict=True):
                write[op.group, target] = list(read[op.group, source])
        self.manager.ops_done()

    def check_blocks_are_accounted_for(self):
        check_blocks(self.manager)
        counts = self.manager.counts()
        used = {
            (group, block, sequence.incoming)
            for sequence in self.live
            for group, table in enumerate(sequence.allocation.tables)
            for block in table.blocks
        }
        assert counts.held == sum(incoming for _, _, incoming in used)
        assert counts.active + counts.held == len({use[:2] for use in used})
        assert counts.total == counts.free + counts.cached + counts.active + counts.held

    def check_the_index_equals_the_cache(self):
        group = self.manager.logged_group
        on_device, on_host = set(map(key_of, group.on_device)), set(map(key_of, group.on_host))
        assert self.index.keys == on_device | on_host
        assert not self.manager.partial or len(self.manager.partial._blocks) <= len(self.index.keys)
        for sequence in self.live if group.layout.window is None else ():
            keys = block_keys(sequence.tokens, sequence.salt, self.block)
            tiers = [0 if key in on_device else 1 if key in on_host else 2 for key in keys]
            assert tiers == sorted(tiers), "a block has left a tier before its child"
            overlap = self.index.overlap(Lookup({self.block: keys}.get))
            assert overlap == (len(keys) - tiers.count(2), tiers.count(1))
