"""kvrelay's commands on a vLLM cluster."""

import json
import os
import subprocess
import sys

import pytest
from servers import ENVIRONMENT, fresh_prompt, rotate, vllm_cluster

from kvrelay.testing.host import reserve_port
from kvrelay.transfer import ucx

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


@pytest.mark.hub
def test_bench_serve_beside_nixl(capsys):
    """Prints the comparison. The servers differ in --kv-transfer-config alone."""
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
    # NIXL gets the UCX settings that kvrelay gives itself.
    ours, theirs = vllm_cluster(**settings), vllm_cluster(ucx.ENVIRONMENT, **settings, **nixl)
    with reserve_port() as ctx_port, reserve_port() as gen_port:
        for server, port in zip(theirs.workers, [ctx_port, gen_port], strict=True):
            server.launch.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
            server.launch.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port.getsockname()[1])
        with ours, theirs:
            prompt = "The three longest rivers of Europe are " * 20
            answer = ours.reference(prompt).text
            assert ours.complete(prompt).text == theirs.complete(prompt).text == answer

            # Each twice, in mirrored order, which shows the noise and cancels a drift.
            columns = f"kvrelay={ours.url}", f"nixl={theirs.url}"
            urls = [f"--url={column}" for column in (*columns, *columns[::-1])]
            load = "--concurrency=1", "--input-tokens=512", "--output-tokens=2", "--requests=12"
            *table, last = kvrelay("bench", "serve", *urls, *load, "--json")

    with capsys.disabled():
        print("", *table, sep="\n")
    assert all(row["vllm_wait_ms"] and not row["failed"] for row in json.loads(last)["rows"])
