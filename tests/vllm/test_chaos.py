"""Chaos on two prefill servers and two decoders, with each kind killed in mid-transfer."""

import json

import pytest

from kvrelay.testing.chaos import run_chaos
from tests.vllm.servers import DEVICE, kvrelay, pair

MARGIN = 0.1  # of a logit's lead: more than float16 rounds away


@pytest.mark.usefixtures("shared_card")
def test_chaos():
    with pair(count=2, max_retries=4, dtype="float32" if DEVICE == "cpu" else "float16") as cluster:
        arguments = "--url", cluster.url, "--requests=120", "--seed=1", "--rate=0.4", "--burst=20"
        *table, summary = kvrelay("chaos", *arguments, f"--margin={MARGIN}", "--json")
        print(*table, sep="\n")
        assert json.loads(summary)["faults"] > 20

        # With --url it cannot reach the servers' processes, which this cluster's owner can.
        kills = ["ctx:kill", "gen:kill"]
        report = run_chaos(cluster, requests=100, seed=1, rate=0.02, kinds=kills, margin=MARGIN)

        print(json.dumps(report.summary()))
        assert not report.problems()
        assert [report.kinds[kind]["mid_transfer"] for kind in kills] == [1, 1]
        for server in cluster.workers * 2:  # the new ones have their turns
            cluster.complete(server.name).ok()
        assert all(server.stats()["transfers"]["completed"] for server in cluster.workers)
