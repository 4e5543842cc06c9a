"""20,000 requests under chaos, half over shared memory and half over TCP; then load alone."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvrelay.testing.chaos.schedule import DISCONNECT, KINDS, LEAVES, ORDEALS, OUTAGES

REQUESTS = 20_000
TRANSPORTS = {"cma": {}, "tcp": {"UCX_TLS": "tcp"}}
BURST = 8000
BAR = 0.999  # the share that is served, or refused with 429 under overload


def soak_chaos(scale, seed):
    """Yields whether each check passed, and what it found."""
    yield from every_kind(scale, seed)
    yield from overload_alone(scale, seed)
    yield from ordeals_alone(scale, seed)


def every_kind(scale, seed):
    kinds, totals, extra = defaultdict(Counter), Counter(), Counter()
    requests = round(REQUESTS * scale / len(TRANSPORTS))
    with ThreadPoolExecutor() as threads:  # side by side, since each mostly waits out its faults
        reports = threads.map(
            partial(run, requests, "--rate=0.29"), itertools.count(seed), TRANSPORTS.values()
        )
    for transport, report in zip(TRANSPORTS, reports, strict=True):
        yield not report["problems"], f"{transport}: {report['problems'] or 'no problem'}"
        yield transport in report["transports"], f"{transport}: moved by {report['transports']}"
        totals.update({key: value for key, value in report.items() if isinstance(value, int)})
        extra.update(report["extra"])
        for kind, row in report["kinds"].items():
            kinds[kind].update(row)

    broken = {key: totals[key] + extra[key] for key in ("wrong", "hung", "leaked_blocks")}
    yield not any(broken.values()), f"{broken} in {totals['audits']} audits"
    enough = totals["requests"] >= int(REQUESTS * scale) - 1 and totals["faults"] >= 2000 * scale
    yield enough, f"{totals['requests']} requests, {totals['faults']} faults"
    yield meets_the_bar("requests that waited", totals)
    yield meets_the_bar("requests in bursts or with heavy bodies", extra)

    rarest = min(KINDS, key=lambda kind: kinds[kind]["requests"])
    fired = kinds[rarest]["requests"]
    yield fired >= int(50 * scale), f"the rarest kind, {rarest}, fired {fired} times"
    for kind in DISCONNECT, *OUTAGES, *LEAVES:
        least = int((20 if kind.endswith(("restart", "leave")) else 50) * scale)
        landed = kinds[kind]["mid_transfer"]
        yield landed >= least, f"{kind} landed in mid-transfer {landed} times"


def overload_alone(scale, seed):
    """With no retries, which could hide a failure that load alone caused."""
    burst = max(1, round(BURST * scale))
    report = run(60, f"--kinds=load --burst={burst} --max-retries=0 --patience=300", seed, {})
    yield not report["problems"], f"overload alone: {report['problems'] or 'no problem'}"
    yield meets_the_bar("requests beside an overload, with no retries", report)
    yield meets_the_bar("requests of the overload, with no retries", report["extra"])


def ordeals_alone(scale, seed):
    """A slow link, few descriptors and changes of membership lose nothing, so need no retry."""
    kinds = [*LEAVES, *ORDEALS]
    options = f"--kinds={','.join(kinds)} --rate=0.03 --max-retries=0"
    report = run(max(300, round(900 * scale)), options, seed, {})
    yield not report["problems"], f"ordeals alone: {report['problems'] or 'no problem'}"
    yield report["kinds"].keys() >= set(kinds), f"ordeals alone: had {', '.join(report['kinds'])}"
    yield meets_the_bar("requests beside an ordeal, with no retries", report)
    yield meets_the_bar("requests of the ordeals, with no retries", report["extra"])


def meets_the_bar(name, counts):
    ok, refused, waited = counts["ok"], counts["refused"], counts["requests"] - counts["abandoned"]
    return ok + refused >= BAR * waited, f"of {waited} {name}, {ok} served and {refused} got 429"


def run(requests, options, seed, env):
    options = [*options.split(), f"--requests={requests}", f"--seed={seed}", "--json"]
    command = [sys.executable, "-m", "kvrelay", "chaos", *options]
    result = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
    *lines, last = result.stdout.splitlines()
    print(*lines, sep="\n", flush=True)
    return json.loads(last)
