"""Seeded random runs of worlds that are too large to search. The real code takes every step."""

import contextlib
import random
from collections import Counter
from functools import partial

from tests.exploration.processes import Receiver, Sender, Violation
from tests.exploration.scenarios import LINKS, Claim, Offer, Scenario
from tests.exploration.search import Counterexample
from tests.exploration.world import SENDER, SHARED, World

OFFERS = 10  # in each run
FAULT_RATES = 0, 0.01, 0.03, 0.1  # the chance at each step; each run has one of them
MOST_STEPS = 10_000


def random_scenario(rng):
    """Prompts share their first block or compete for it, and one ticket in ten is used twice."""
    offers, claims = [], []
    for number in range(OFFERS):
        prompt = rng.choice("ab") + chr(ord("c") + number)
        blocks = rng.randrange(2), 2 + rng.randrange(3)
        offers.append(Offer(prompt, blocks, streamed=rng.random() < 0.2))
        claims.append(Claim(number, rng.randint(1, 2)))
        if rng.random() < 0.1:
            claims.append(Claim(number, rng.randint(1, 2), rng.choice([None, "xy"])))
    return Scenario(tuple(offers), tuple(claims), has_kernels=rng.random() < 0.2)


class RandomWorld(World):
    def __init__(self, seed, counts, trace=None):
        self._rng, self._counts, self._trace = random.Random(seed), counts, trace
        super().__init__(random_scenario(self._rng), self._rng.choice(LINKS))
        self._fault_rate = self._rng.choice(FAULT_RATES)
        self._processes = [Receiver(partial(self._emit, n), n) for n in range(1, len(self.busy))]
        self._processes.insert(SENDER, Sender(partial(self._emit, SENDER), life=0))

    def run(self):
        for _ in range(MOST_STEPS):
            if not self._do_something(self.events()):
                self.check_final()
                self._counts["hand-offs"] += len(self.leases)
                self._counts["collected"] += sum(lease.collected for lease in self.leases)
                return
        raise Violation("the run does not end")

    def step(self, process, *input):
        self.busy[process] = True
        self._processes[process].take(*input)
        self.busy[process] = None

    def timers(self, process):
        return self._processes[process].timers()

    def replace_sender(self, life):
        self._processes[SENDER] = Sender(partial(self._emit, SENDER), life)

    def _emit(self, process, name, *args):
        while name in SHARED and self._rng.random() < 0.2:  # the others run, and this one waits
            self._do_something([event for event in self.events() if event[0] != "resume"])
        return getattr(self, name)(process, *args)

    def _do_something(self, events):
        if events and self._rng.random() < self._fault_rate and (faults := self.faults()):
            event = self._rng.choice(faults)
            self._counts["faults"] += "heartbeat" not in event
        elif events:
            event = self._rng.choice(events)
        else:
            return False
        if self._trace is not None:
            self._trace.append(self.describe(event))
        self.do(event)
        return True


def simulate(seeds):
    """Counts of what happened. Raises a Counterexample if a run breaks a rule."""
    counts = Counter()
    for seed in seeds:
        try:
            RandomWorld(seed, counts).run()
        except Violation as violation:
            raise Counterexample(f"seed {seed}", violation, _events_of(seed)) from violation
    return counts


def _events_of(seed):
    trace = []
    with contextlib.suppress(Violation):
        RandomWorld(seed, Counter(), trace).run()
    return trace
