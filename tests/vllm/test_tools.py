"""kvrelay's commands on a vLLM cluster."""

import json
import os
import signal
from contextlib import contextmanager

from kvrelay.bench.serve.report import print_table
from kvrelay.launch.host import reserve_port
from kvrelay.testing import default_model
from kvrelay.transfer.transport.environment import UCX_DEFAULTS
from tests.vllm.servers import fresh_prompt, kvrelay, rotate, serve_by_hand, vllm_cluster

# With next to no weights, so that the hand-off is not lost in the noise of prefill.
KV_OF_SMOLLM2 = {
    "num_hidden_layers": 30,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
LOAD = "--concurrency=1", "--input-tokens=256", "--output-tokens=1", "--requests=24", "--json"


def test_status(cluster):
    rotate(cluster, *cluster.workers)
    cluster.complete(fresh_prompt(40)).ok()

    workers = json.loads(kvrelay("status", "--url", cluster.url, "--json")[-1])["workers"]

    assert [worker["stats"]["blocks"]["total"] for worker in workers] == [256] * 4
    assert any(worker["stats"]["links"] for worker in workers)


def test_a_refusal_ends_the_server_with_its_reason():
    cluster = vllm_cluster(gen=0)
    try:
        cluster.ctx[0].process = serve_by_hand(
            cluster.ctx[0], kv_connector_extra_config={"timeout": 1}
        )
        assert cluster.ctx[0].wait_exit(timeout=600) != 0
        assert "has no key timeout" in cluster.ctx[0].log()
    finally:
        cluster.stop()


@contextmanager
def frozen(cluster):
    """NIXL's workers keep their cores busy even when idle."""
    for worker in cluster.workers:
        os.killpg(worker.pid, signal.SIGSTOP)
    yield
    for worker in cluster.workers:
        os.killpg(worker.pid, signal.SIGCONT)


def test_bench_serve_beside_nixl(capsys):
    """Prints the comparison. The servers differ in their connector alone."""
    settings = {
        "model": str(default_model(**KV_OF_SMOLLM2, hidden_size=48, intermediate_size=32)),
        "kv_cache_config": {"tokens_per_block": 128},
        "worker_timeout_ms": 600_000,
    }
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
    ours, theirs = vllm_cluster(**settings), vllm_cluster(UCX_DEFAULTS, **settings, **nixl)
    turns, rows = [("ours", ours, theirs), ("nixl", theirs, ours)], []
    with reserve_port() as ctx_port, reserve_port() as gen_port:
        for server, port in zip(theirs.workers, [ctx_port, gen_port], strict=True):
            side_channel = {"HOST": "127.0.0.1", "PORT": str(port.getsockname()[1])}
            server.start(env={f"VLLM_NIXL_SIDE_CHANNEL_{k}": v for k, v in side_channel.items()})
        with ours, theirs:
            for name, cluster, other in turns + turns[::-1]:  # mirrored, to cancel a drift
                with frozen(other):
                    output = kvrelay("bench", "serve", f"--url={name}={cluster.url}", *LOAD)
                rows += json.loads(output[-1])["rows"]

    with capsys.disabled():
        print_table(rows)
    assert all(row["vllm_wait_ms"] and not row["failed"] for row in rows)
