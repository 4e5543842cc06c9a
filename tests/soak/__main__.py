"""Checks that are too long, or too dependent on a quiet machine, for scripts/test."""

import argparse
import sys

from tests.soak.chaos import soak_chaos
from tests.soak.growth import soak_growth
from tests.soak.protocol import soak_explore, soak_simulate
from tests.soak.roles import soak_roles
from tests.soak.steady import soak_steady

PARTS = {
    "chaos": lambda options: soak_chaos(options.scale, options.seed),
    "growth": lambda options: soak_growth(),
    "steady": lambda options: soak_steady(options.scale),
    "roles": lambda options: soak_roles(options.scale, options.seed),
    "explore": lambda options: soak_explore(),
    "simulate": lambda options: soak_simulate(options.scale, options.seed),
}

parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
parser.add_argument("part", nargs="?", choices=PARTS, help="default: all")
parser.add_argument("--scale", type=float, default=1, help="shortens the run and its minimums")
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

checks = []
for part in [options.part] if options.part else PARTS:
    checks += PARTS[part](options)
print()
for passed, finding in checks:
    print("ok    " if passed else "FAILED", finding)
sys.exit(0 if all(passed for passed, _ in checks) else 1)
