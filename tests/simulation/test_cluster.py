"""Two ctx and two gen on virtual clocks, under any order of events and any mix of faults.

After every event no block is without an owner or has two writers, and no token is wrong. At the
end of every run each request has ended, each pool is clean, and a fresh request is served.
"""

import itertools
import random
from collections import Counter

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from kvrelay.core.faults import FaultRule
from tests.simulation.requests import Request
from tests.simulation.workers import MAX_LEASE, QUEUE_TIMEOUT, LoopWorld, T, Worker
from tests.transfer.simulation import LINKS

STYLES = ["context_first", "generation_first", "vllm", "plain"]
POINTS = ["ctx.prefill", "ctx.send", "ctx.chunk", "ctx.commit", "gen.pull", "gen.decode"]
SHAPES = [
    {"role": "ctx", "block_size": 4, "pool_tokens": 48},
    {"role": "ctx", "block_size": 2, "pool_tokens": 36},
    {"role": "gen", "block_size": 4, "pool_tokens": 40},
    {"role": "gen", "block_size": 8, "pool_tokens": 48, "recompute": True},
]

seeds = st.integers(0, 2**16)
seen = Counter()  # over all runs, to show that they reach the cases that matter


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.workers, self.crashed, self.requests = LoopWorld(), [], [], []

    @initialize(windows=st.sampled_from([(None,), (None, 6), (6,)]), seed=seeds)
    def start(self, windows, seed):
        self.windows, self.random = windows, random.Random(seed)
        self.workers = [self._new_worker(shape) for shape in SHAPES]
        self.submit(count=3, events=10)

    # Traffic. Each rule lets some events pass first, so that it falls in the midst of things.

    @rule(count=st.integers(1, 4), events=st.integers(0, 20))
    def submit(self, count, events):
        self.proceed(events)
        for _ in range(count):
            # Few distinct beginnings, so that prompts share blocks.
            shared = [self.random.randrange(2)] * self.random.randrange(13)
            prompt = shared + self.random.choices(range(9), k=self.random.randint(1, 8))
            self._submit(prompt, self.random.randint(1, 16), self.random.choice(STYLES))

    @rule(events=st.integers(1, 60))
    def proceed(self, events):
        for _ in range(events):
            if possible := self._events():
                self._do(self.random.choice(possible))

    @rule(events=st.integers(0, 30))
    def outrun_the_engines(self, events):
        """Transfers go as far as they can while no step ends."""
        self.submit(count=3, events=events)
        while possible := [event for event in self._events() if event[0] != "step"]:
            self._do(self.random.choice(possible))

    @rule(seconds=st.sampled_from([T / 10, T / 2, T, 2.5 * T]), events=st.integers(0, 20))
    def delay_everything(self, seconds, events):
        self.proceed(events)
        self.world.advance(seconds)

    @rule(events=st.integers(0, 20), release=st.booleans())
    def disconnect(self, events, release):
        self.proceed(events)
        for request in self._one_of([r for r in self.requests if r.is_open]):
            request.disconnect()
            if release and request.ctx.node.runs:
                request.ctx.transfers.release(request.transfer_id)

    @rule()
    def retry(self):
        for request in self.requests:
            if not request.is_open and not request.finished:
                seen["resumed"] += bool(request.tokens)
                request.attempt(self._any("ctx"), self._any("gen"))

    # Faults.

    @rule(point=st.sampled_from(POINTS), action=st.sampled_from(["drop", "delay", "error"]))
    def inject(self, point, action):
        # Only its client's leaving ends a sequence that the engine has dropped.
        if action != "drop" or point not in ("ctx.prefill", "gen.decode"):
            self._any(point[:3]).faults.add(FaultRule(point, action, count=1, ms=700))

    @rule()
    def strike_in_mid_transfer(self):
        """Run until a transfer is at some point, and let a fault fall there."""
        until = self.random.choice(["Pull", "Grant", "start", "land", "check", "Done"])
        self.submit(count=1, events=0)
        for _ in range(80):
            possible = self._events()
            if not possible or until in dict(possible):
                break
            self._do(self.random.choice(possible))
        self.random.choice(
            [
                self.disconnect_all,
                lambda: self.world.advance(T),
                self.duplicate_message,
                self.cut_connection,
                self.crash_and_restart,
            ]
        )()
        self.world.advance(0)
        self.holds()
        # Others get the freed blocks while the bytes are still on their way.
        self.submit(count=2, events=0)
        for _ in range(12):
            for step in self._one_of([event for event in self._events() if event[0] == "step"]):
                self._do(step)

    def disconnect_all(self):
        for request in self.requests:
            request.disconnect()

    def duplicate_message(self):
        busy = [wire for wire in self.world.wires if wire.outbox and wire.other.node.runs]
        for wire in self._one_of(busy):
            wire.deliver(duplicate=True)

    def cut_connection(self):
        running = [w for w in self.world.wires if w.node.runs and w.other.node.runs]
        for wire in self._one_of([wire for wire in running if not wire.closed]):
            wire.cut()

    @rule()
    def freeze_or_thaw(self):
        node = self.random.choice(self.workers).node
        node.frozen = not node.frozen

    def crash_and_restart(self):
        index = self.random.randrange(len(SHAPES))
        self.workers[index].node.crash()
        self.crashed.append(self.workers[index])
        self.workers[index] = self._new_worker(SHAPES[index])

    @rule()
    def reset_prefix_cache(self):
        self.random.choice(self.workers).blocks.reset()

    # Checks.

    @invariant()
    def holds(self):
        self.world.advance(0)
        for worker in self.workers:
            if worker.node.runs:
                worker.check()
        for request in self.requests:
            request.check()

    def teardown(self):
        try:
            if self.workers:
                self._check_recovery()
        finally:
            for worker in self.workers + self.crashed:
                worker.end()

    def _check_recovery(self):
        for worker in self.workers:
            worker.node.frozen = False
            worker.faults.rules.clear()
        self._settle(MAX_LEASE + QUEUE_TIMEOUT + 2 * T)
        assert not [request.name for request in self.requests if request.is_open], "hung"
        assert all(worker.is_clean() for worker in self.workers), "leaked"
        self._tally()

        pairs = itertools.product(self.workers[:2], self.workers[2:])
        self.requests = []
        for style, (ctx, gen) in zip(STYLES, pairs, strict=True):
            self._submit([0] * 9, 3, style, ctx, gen)
        self._settle(3 * T)
        assert all(request.finished for request in self.requests)

    def _settle(self, seconds):
        deadline = self.world.now + seconds
        while True:
            self.holds()
            while possible := self._events():
                self._do(self.random.choice(possible))
            idle = not any(request.is_open for request in self.requests)
            if self.world.now >= deadline or (idle and all(w.is_clean() for w in self.workers)):
                return
            self.world.advance(T / 4)

    def _tally(self):
        seen.update(request.style for request in self.requests if request.finished)
        seen["crashed"] += len(self.crashed)
        for worker in self.workers:
            seen["preempted"] += worker.scheduler.preemptions
            seen["reused"] += worker.scheduler.tokens.reused
            for outcome in "completed", "timed_out", "cancelled", "failed":
                seen[f"{worker.role} {outcome}"] += getattr(worker.side.stats, outcome)

    def _new_worker(self, shape):
        return Worker(self.world, windows=self.windows, link=self.random.choice(LINKS), **shape)

    def _submit(self, prompt, max_tokens, style, ctx=None, gen=None):
        name = f"r{self.random.getrandbits(48)}"
        self.requests.append(request := Request(name, prompt, max_tokens, style, self.windows))
        request.attempt(ctx or self._any("ctx"), gen or self._any("gen"))

    def _events(self):
        self.world.advance(0)
        steps = [("step", w.finish_step) for w in self.workers if w.step and w.node.runs]
        hand_offs = [("hand off", r.hand_off) for r in self.requests if r.ticket]
        return self.world.events() + steps + hand_offs

    def _do(self, event):
        seen["events"] += 1
        self.world.do(event)
        self.holds()

    def _any(self, role):
        return self.random.choice([worker for worker in self.workers if worker.role == role])

    def _one_of(self, items):
        return self.random.sample(items, min(1, len(items)))


def test_no_order_of_events_leaks_a_block_hangs_a_request_or_yields_a_wrong_token():
    # A shorter run draws other events from its seed, so shrinking takes minutes and gains little.
    quick = settings(
        max_examples=30, stateful_step_count=25, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(Cluster, settings=quick)
    outcomes = itertools.product(["ctx", "gen"], ["completed", "timed_out", "cancelled", "failed"])
    cases = [*STYLES, "preempted", "reused", "resumed", "crashed", *map(" ".join, outcomes)]
    assert [case for case in cases if not seen[case]] == []
