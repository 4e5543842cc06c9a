"""Random work on two workers that hand off to each other, and pull each other's prefixes.

They have the same windows, but each its own block size, pool, host tier and partial reuse.
"""

import random
from collections import Counter

import pytest

from tests.builtin.cache.workers import Sequence, Worker

WINDOWS = [(None,), (None, 3), (None, 11), (2,), (4,), (9,), (1, 6)]
RUNS, ACTIONS = 60, 60


class Run:
    def __init__(self, windows, seed, seen):
        self.random, self.seen = random.Random(seed), seen
        pick = self.random.choice
        self.workers = [
            Worker(windows, pick([1, 2, 3, 4, 8]), pick([5, 9, 20]), pick([0, 2, 12]), pick([0, 1]))
            for _ in range(2)
        ]

    def act(self):
        """One action on a random worker, with a prompt that begins as many others do."""
        pick = self.random.choice
        self.random.shuffle(self.workers)
        self.here, self.there = self.workers
        length = self.random.randint(1, 24)
        self.prompt = ([0] * pick([0, 4, 7, 9, 17]) + [pick([0, 1, 2])] * length)[:length]
        self.salt = pick([None, None, None, ""])
        weights = {self.reserve: 2, self.reserve_incoming: 2, self.compute: 5, self.free: 6}
        weights |= {self.serve: 5, self.hand_off: 5, self.pull: 5, self.here.manager.reset: 0.2}
        self.random.choices(list(weights), weights.values())[0]()
        for worker in self.workers:
            worker.check_blocks_are_accounted_for()
            worker.check_the_index_equals_the_cache()

    def reserve(self):
        self.here.reserve(self.prompt, self.salt, reuse=self.random.random() < 0.75)

    def reserve_incoming(self):
        self.here.reserve_incoming(self.prompt, self.salt, self.random.random() < 0.5)

    def compute(self):
        if self.here.live:
            self._run(self.here, self.random.choice(self.here.live))

    def free(self):
        if self.here.live:
            self.here.free(self.random.choice(self.here.live))

    def serve(self):
        if sequence := self._prefill():
            self._run(self.here, sequence)
            self.here.free(sequence)

    def hand_off(self):
        if not (prefilled := self._prefill()):
            return
        gen = self.there
        if sequence := gen.reserve_incoming(self.prompt, self.salt, self.random.random() < 0.5):
            gen.receive(sequence, self.here.reader(prefilled.allocation))
            self._run(gen, sequence)
            gen.free(sequence)
            self.seen["hand-offs"] += gen.block != self.here.block
        self.here.free(prefilled)

    def pull(self):
        lender, ctx = self.there, self.here
        if not (loan := lender.manager.reserve_to_lend(self.prompt, self.salt, ctx.block)):
            return
        lender.apply_ops()
        prefix = self.prompt[: loan.num_cached]
        if room := ctx.manager.reserve_to_borrow(prefix, self.salt):
            ctx.receive(Sequence(room, prefix, self.salt, 0, incoming=True), lender.reader(loan))
            ctx.manager.free(room)
            again = ctx.manager.reserve_to_lend([*prefix, 0], self.salt)
            assert again.num_cached == len(prefix), "all that was pulled can be used"
            ctx.manager.free(again)
            self.seen["pulls"] += lender.block != ctx.block
        lender.manager.free(loan)
        lender.manager.demote(prefix, self.salt)
        self.serve()

    def _prefill(self):
        if sequence := self.here.reserve(self.prompt, self.salt):
            cached = sequence.computed
            self.seen["partial hits"] += cached % self.here.block and cached < len(self.prompt) - 1
            while sequence.computed < len(self.prompt):
                self.here.step(sequence)
        return sequence

    def _run(self, worker, sequence):
        for _ in range(self.random.randint(0, 9)):
            worker.step(sequence)

    def end(self):
        for worker in self.workers:
            for sequence in list(worker.live):
                worker.free(sequence)
            worker.check_blocks_are_accounted_for()


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_every_token_finds_its_own_kv_and_no_block_is_lost(windows):
    seen = Counter()
    for seed in range(RUNS):
        run = Run(windows, seed, seen)
        for _ in range(ACTIONS):
            run.act()
        run.end()
    assert min(seen[case] for case in ("hand-offs", "pulls", "partial hits")) >= 10, seen
