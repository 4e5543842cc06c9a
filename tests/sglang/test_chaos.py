"""Chaos on two prefill servers and two decoders, with each kind killed in mid-transfer."""

import json
import subprocess
import sys

from kvrelay.testing.chaos import run_chaos
from tests.sglang.servers import sglang_cluster

BY_CACHE = {"router": {"type": "kv_cache_aware"}}


def test_chaos():
    with sglang_cluster([{}] * 2, [{}] * 2, max_retries=4, context_servers=BY_CACHE) as cluster:
        argv = [sys.executable, "-m", "kvrelay", "chaos", "--url", cluster.url, "--json"]
        argv += ["--requests=120", "--seed=1", "--rate=0.4", "--burst=20"]
        done = subprocess.run(argv, env=cluster.ctx[0].launch.env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert json.loads(done.stdout.splitlines()[-1])["faults"] > 20

        # With --url it cannot reach the servers' processes, which this cluster's owner can.
        kills = ["ctx:kill", "gen:kill"]
        report = run_chaos(cluster, requests=100, seed=1, rate=0.02, kinds=kills, patience=300)

        print(json.dumps(report.summary()))
        assert not report.problems()
        assert [report.kinds[kind]["mid_transfer"] for kind in kills] == [1, 1]
