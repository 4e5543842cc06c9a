"""kvrelay's commands on a vLLM cluster."""

import json
import os
import subprocess
import sys

import pytest
from servers import ENVIRONMENT, fresh_prompt, rotate, vllm_cluster

from kvrelay.bench.serve import print_table
from kvrelay.testing.host import reserve_port
from kvrelay.transfer import ucx

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOAD = "--concurrency=1", "--input-tokens=256", "--output-tokens=1", "--requests=16"


def kvrelay(*arguments):
    argv = [sys.executable, "-m", "kvrelay", *arguments]
    done = subprocess.run(argv, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_status(cluster):
    rotate(cluster, *cluster.workers)
    cluster.complete(fresh_prompt(40)).ok()

    workers = json.loads(kvrelay("status", "--url", cluster.url, "--json")[-1])["workers"]

    assert [worker["stats"]["blocks"]["total"] for worker in workers] == [256] * 4
    assert any(worker["stats"]["links"] for worker in workers)


def test_chaos(cluster):
    rotate(cluster, *cluster.workers)

    arguments = "--url", cluster.url, "--requests", "120", "--seed", "1", "--rate", "0.4"
    report = json.loads(kvrelay("chaos", *arguments, "--json")[-1])

    assert report["faults"] > 20
    assert (report["wrong"], report["hung"], report["leaked_blocks"]) == (0, 0, 0)


def test_pipeline_parallelism_is_refused_at_start_up():
    cluster = vllm_cluster(gen=0, engine_args=["--pipeline-parallel-size=2"])
    try:
        cluster.ctx[0].start()
        assert cluster.ctx[0].wait_exit(timeout=600) != 0
        assert "pipeline_parallel_size is 2" in cluster.ctx[0].log()
    finally:
        cluster.stop()


def bench(cluster, name):
    with cluster:
        prompt = "The three longest rivers of Europe are " * 20
        assert cluster.complete(prompt).text == cluster.reference(prompt).text
        *_, last = kvrelay("bench", "serve", f"--url={name}={cluster.url}", *LOAD, "--json")
    return json.loads(last)["rows"][0]


@pytest.mark.hub
def test_bench_serve_beside_nixl(capsys):
    """Prints the comparison. The servers differ in their connector alone.

    The pairs take turns, since NIXL's workers keep their cores busy even when idle.
    """
    settings = {"model": SMALL_MODEL, "kv_cache_config": {"tokens_per_block": 128}}
    nixl = {
        f"{section}_servers": {
            "engine_args": [
                "--kv-transfer-config",
                json.dumps({"kv_connector": "NixlConnector", "kv_role": role}),
            ]
        }
        for section, role in [("context", "kv_producer"), ("generation", "kv_consumer")]
    }
    rows = [bench(vllm_cluster(**settings), "kvrelay")]
    theirs = vllm_cluster(ucx.ENVIRONMENT, **settings, **nixl)  # with the UCX settings that we use
    with reserve_port() as ctx_port, reserve_port() as gen_port:
        for server, port in zip(theirs.workers, [ctx_port, gen_port], strict=True):
            server.launch.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
            server.launch.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port.getsockname()[1])
        rows.append(bench(theirs, "NixlConnector"))

    with capsys.disabled():
        print_table(rows)
    assert all(row["vllm_wait_ms"] and not row["failed"] for row in rows)
