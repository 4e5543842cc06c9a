"""The transfer protocol by itself: a deep search, and a long random run."""

import itertools
import logging
from collections import Counter

from tests.exploration.random_runs import simulate
from tests.exploration.scenarios import DEEP, LINKS, SCENARIOS
from tests.exploration.search import Counterexample, Search

HAND_OFFS, FAULTS = 1_000_000, 100_000
RUNS_PER_LINE = 1000


def soak_explore():
    logging.getLogger("kvrelay").setLevel(logging.CRITICAL)
    total = 0
    for link, (name, faults) in itertools.product(LINKS, DEEP.items()):
        try:
            states = Search(f"{name}, {link}", SCENARIOS[name], link).run(faults)
        except Counterexample as counterexample:
            return [(False, str(counterexample))]
        print(f"{name}, {link}, faults up to {faults}: {states:,} states", flush=True)
        total += states
    return [(True, f"all {total:,} states keep the rules")]


def soak_simulate(scale, seed):
    logging.getLogger("kvrelay").setLevel(logging.CRITICAL)
    counts, seeds = Counter(), itertools.count(seed << 32)
    while True:
        try:
            counts += simulate(itertools.islice(seeds, RUNS_PER_LINE))
        except Counterexample as counterexample:
            return [(False, str(counterexample))]
        summary = ", ".join(f"{counts[n]:,} {n}" for n in ("hand-offs", "collected", "faults"))
        if counts["hand-offs"] >= scale * HAND_OFFS and counts["faults"] >= scale * FAULTS:
            return [(True, f"{summary}: no rule was broken")]
        print(summary, flush=True)
