"""20,000 requests under chaos, half over shared memory and half over TCP."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvrelay.testing.chaos.schedule import DISCONNECT, KINDS, OUTAGES

REQUESTS = 20_000
TRANSPORTS = {"cma": {}, "tcp": {"UCX_TLS": "tcp"}}


def soak_chaos(scale, seed):
    """Yields whether each check passed, and what it found."""
    kinds, totals = defaultdict(Counter), Counter()
    requests = round(REQUESTS * scale / len(TRANSPORTS))
    with ThreadPoolExecutor() as threads:  # side by side, since each mostly waits out its faults
        reports = threads.map(partial(run, requests), itertools.count(seed), TRANSPORTS.values())
    for transport, report in zip(TRANSPORTS, reports, strict=True):
        yield not report["problems"], f"{transport}: {report['problems'] or 'no problem'}"
        yield transport in report["transports"], f"{transport}: moved by {report['transports']}"
        totals.update({key: value for key, value in report.items() if isinstance(value, int)})
        for kind, row in report["kinds"].items():
            kinds[kind].update(row)

    broken = {key: totals[key] for key in ("wrong", "hung", "leaked_blocks")}
    yield not any(broken.values()), f"{broken} in {totals['audits']} audits"
    enough = totals["requests"] >= int(REQUESTS * scale) - 1 and totals["faults"] >= 2000 * scale
    yield enough, f"{totals['requests']} requests, {totals['faults']} faults"
    waited = totals["requests"] - totals["abandoned"]
    yield totals["ok"] >= 0.99 * waited, f"{totals['ok']} of {waited} that waited succeeded"

    rarest = min(KINDS, key=lambda kind: kinds[kind]["requests"])
    fired = kinds[rarest]["requests"]
    yield fired >= int(50 * scale), f"the rarest kind, {rarest}, fired {fired} times"
    for kind in DISCONNECT, *OUTAGES:
        least = int((20 if kind.endswith("restart") else 50) * scale)
        landed = kinds[kind]["mid_transfer"]
        yield landed >= least, f"{kind} landed in mid-transfer {landed} times"


def run(requests, seed, env):
    options = [f"--requests={requests}", f"--seed={seed}", "--json"]
    command = [sys.executable, "-m", "kvrelay", "chaos", *options]
    result = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
    *lines, last = result.stdout.splitlines()
    print(*lines, sep="\n", flush=True)
    return json.loads(last)
