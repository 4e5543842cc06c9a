"""Random work against a pool whose slots record which prefix's KV they hold."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvrelay.cache import Allocation
from kvrelay.cache.log import as_event
from kvrelay.cache.ops import Offload, Onboard, Poison
from kvrelay.coordinator.index import BlockIndex, Directory, Lookup
from kvrelay.core.hashing import block_keys, key_of
from tests.cache.managers import manager_of

BLOCK, CHUNK = 2, 3
prompts = st.builds(
    lambda fork, token, length: ([0] * fork + [token] * length)[:length],
    st.sampled_from([0, 4, 7, 9]),
    st.integers(0, 2),
    st.integers(1, 16),
)
salts = st.sampled_from([None, None, None, ""])
which = st.integers(0, 5)


@dataclass
class Sequence:
    allocation: Allocation
    tokens: list
    salt: str | None
    computed: int
    incoming: bool = False
    resample: bool = False

    def kv(self, position):
        return self.salt, *self.tokens[: position + 1]


class Machine(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from([(None,), (None, 3), (4,), (1, 6)]),
        blocks=st.sampled_from([5, 9, 20]),
        host_blocks=st.sampled_from([0, 2, 12]),
        partial=st.booleans(),
    )
    def start(self, windows, blocks, host_blocks, partial):
        config = {"poison_freed_blocks": True, "enable_partial_reuse": partial}
        self.manager = manager_of(blocks, host_blocks, windows, BLOCK, CHUNK, **config)
        self.groups = self.manager.layout.groups
        self.device, self.host, self.live = {}, {}, []
        self.index = BlockIndex(Directory())
        self.index.restart(BLOCK, self.manager.logged_group.layout.window)
        self.manager.log.listeners.append(lambda change: self.index.apply(as_event(change)))

    @rule(tokens=prompts, salt=salts, reuse=st.sampled_from([True, True, True, False]))
    def reserve(self, tokens, salt, reuse):
        if not self.manager.fits(len(tokens)):
            return
        if allocation := self.manager.reserve(tokens, salt, reuse=reuse):
            self.live.append(Sequence(allocation, tokens, salt, allocation.num_cached))
        assert self.live, "what fits must run in an idle pool"

    @rule(tokens=prompts, salt=salts, resample=st.booleans())
    def reserve_incoming(self, tokens, salt, resample):
        if not self.manager.fits(len(tokens) + 1):
            return
        if allocation := self.manager.reserve_incoming(tokens, salt, resample=resample):
            self.live.append(Sequence(allocation, tokens, salt, 0, True, resample))
            if self.manager.is_ready(allocation):
                self.receive(self.live[-1])
        assert self.live, "what fits must run in an idle pool"

    @precondition(lambda self: self.live)
    @rule(number=which, steps=st.integers(1, 6))
    def run(self, number, steps):
        sequence = self.live[number % len(self.live)]
        for _ in range(steps):
            self.step(sequence)

    @precondition(lambda self: self.live)
    @rule(number=which)
    def free(self, number):
        self.manager.free(self.live.pop(number % len(self.live)).allocation)

    @rule(tokens=prompts, salt=salts)
    def serve(self, tokens, salt):
        running = len(self.live)
        self.reserve(tokens, salt, reuse=True)
        if len(self.live) > running:
            self.run(running, 6)
            self.free(running)

    @rule(tokens=prompts, salt=salts, resample=st.booleans())
    def serve_incoming(self, tokens, salt, resample):
        running = len(self.live)
        self.reserve_incoming(tokens, salt, resample)
        if len(self.live) > running:
            self.run(running, 2)
            self.free(running)

    @rule(tokens=prompts, salt=salts)
    def lend(self, tokens, salt):
        if not (loan := self.manager.reserve_to_lend(tokens, salt)):
            return
        self.apply_ops()
        lent = Sequence(loan, tokens[: loan.num_cached], salt, loan.num_cached)
        for group, table in enumerate(loan.tables):
            for position in range(self.groups[group].first_needed(lent.computed), lent.computed):
                block = table.blocks[position // BLOCK - table.start // BLOCK]
                assert self.device[group, block][position % BLOCK] == lent.kv(position)
        self.manager.free(loan)
        self.manager.demote(lent.tokens, salt)

    @rule(tokens=prompts, salt=salts)
    def borrow(self, tokens, salt):
        prefix = tokens[: len(tokens) // BLOCK * BLOCK]
        if prefix and (room := self.manager.reserve_to_borrow(prefix, salt)):
            self.apply_ops()
            self.receive(Sequence(room, prefix, salt, 0, incoming=True))
            self.manager.free(room)

    @precondition(lambda self: self.manager.log.next_id % 7 == 6)
    @rule()
    def reset(self):
        self.manager.reset()

    def receive(self, sequence):
        """As a transfer does, outside step order."""
        for group, table in enumerate(sequence.allocation.missing):
            for block in table.blocks:
                self.device[group, block] = [None] * BLOCK
            for position in range(table.start, len(sequence.tokens)):
                block = table.blocks[position // BLOCK - table.start // BLOCK]
                self.device[group, block][position % BLOCK] = sequence.kv(position)
        sequence.incoming, sequence.computed = False, len(sequence.tokens) - sequence.resample
        self.manager.unhold(sequence.allocation)
        self.manager.advance(sequence.allocation, sequence.tokens, sequence.computed)

    def step(self, sequence):
        if sequence.incoming:
            self.apply_ops()
            assert self.manager.is_ready(sequence.allocation)
            return self.receive(sequence)
        if sequence.computed == len(sequence.tokens):
            if not self.manager.grow(sequence.allocation, sequence.computed + 1):
                assert len(self.live) > 1 or not self.manager.fits(sequence.computed + 1)
                return None
            sequence.tokens = [*sequence.tokens, sequence.tokens[-1]]
        self.apply_ops()
        stop = min(sequence.computed + CHUNK, len(sequence.tokens))
        for group, table in enumerate(sequence.allocation.tables):
            for position in range(self.groups[group].first_needed(sequence.computed), stop):
                assert position >= table.start
                block = table.blocks[(position - table.start) // BLOCK]
                slots = self.device.setdefault((group, block), [None] * BLOCK)
                if position >= sequence.computed:
                    assert slots[position % BLOCK] is None or self.owners(group, block) == 1
                    slots[position % BLOCK] = sequence.kv(position)
                assert slots[position % BLOCK] == sequence.kv(position)
        sequence.computed = stop
        return self.manager.advance(sequence.allocation, sequence.tokens, stop)

    def owners(self, group, block):
        return sum(block in sequence.allocation.tables[group].blocks for sequence in self.live)

    def apply_ops(self):
        for op in self.manager.take_ops():
            if isinstance(op, Poison):
                self.device.update({(op.group, block): [None] * BLOCK for block in op.blocks})
                continue
            read = self.host if isinstance(op, Onboard) else self.device
            write = self.host if isinstance(op, Offload) else self.device
            for source, target in zip(op.sources, op.targets, strict=True):
                write[op.group, target] = list(read[op.group, source])
        self.manager.ops_done()

    @invariant()
    def blocks_are_accounted_for(self):
        self.manager.check()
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

    @invariant()
    def the_index_equals_the_cache(self):
        group = self.manager.logged_group
        on_device, on_host = set(map(key_of, group.on_device)), set(map(key_of, group.on_host))
        assert self.index.keys == on_device | on_host
        assert len(self.manager.partial or ()) <= len(self.index.keys)
        for sequence in self.live if group.layout.window is None else ():
            keys = block_keys(sequence.tokens, sequence.salt, BLOCK)
            tiers = [0 if key in on_device else 1 if key in on_host else 2 for key in keys]
            assert tiers == sorted(tiers), "a block has left a tier before its child"
            overlap = self.index.overlap(Lookup({BLOCK: keys}.get))
            assert overlap == (len(keys) - tiers.count(2), tiers.count(1))

    def teardown(self):
        for sequence in getattr(self, "live", ()):
            self.manager.free(sequence.allocation)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=80, stateful_step_count=40)
