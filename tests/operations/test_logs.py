"""One request, followed through a cluster by its id."""

import json

from kvrelay.testing import wait_until


def test_an_id_is_in_all_three_logs_and_its_prompt_in_none(cluster):
    cluster.complete("a private matter", request_id="trace-me").ok()
    timeline = cluster.coordinator.get("/perf_metrics").body[-1]
    assert timeline["request_id"] == "trace-me"
    stages = "routing", "ctx_queue", "prefill", "gen_queue", "transfer", "decode"
    assert all(0 <= timeline["timings"][f"{stage}_ms"] < timeline["total_ms"] for stage in stages)

    def processes():
        lines = (
            json.loads(line) for server in cluster.servers for line in server.log().splitlines()
        )
        return {line["process"] for line in lines if line.get("request_id") == "trace-me"}

    wait_until(lambda: len(processes()) == 3)
    assert processes() == {
        f"coordinator:{cluster.coordinator.port}",
        *(f"{role}:{timeline[role].rpartition(':')[2]}" for role in ("ctx", "gen")),
    }
    assert "private" not in cluster.logs(10_000)


def test_a_worker_says_that_it_is_loading(cluster):
    first = json.loads(cluster.ctx[0].log().splitlines()[0])
    assert first["message"] == f"loading {cluster.config.model}"
