"""Checks that are too long, or too dependent on a quiet machine, for scripts/test."""

import argparse
import sys

from tests.soak.chaos import soak_chaos
from tests.soak.growth import soak_growth
from tests.soak.steady import soak_steady

parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
parser.add_argument("part", nargs="?", choices=["chaos", "growth", "steady"], help="default: all")
parser.add_argument("--scale", type=float, default=1, help="shortens the run and its minimums")
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

checks = []
if options.part in (None, "chaos"):
    checks += soak_chaos(options.scale, options.seed)
if options.part in (None, "growth"):
    checks += soak_growth()
if options.part in (None, "steady"):
    checks += soak_steady(options.scale)
print()
for passed, finding in checks:
    print("ok    " if passed else "FAILED", finding)
sys.exit(0 if all(passed for passed, _ in checks) else 1)
