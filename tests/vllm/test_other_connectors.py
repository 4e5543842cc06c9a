"""The connector beside another that offloads the cache."""

import json

import pytest

from kvrelay.testing import wait_until
from tests.vllm.checks import check_pair
from tests.vllm.layouts import flags
from tests.vllm.servers import BLOCK, DEVICE, fresh_prompt, metric, pair

pytestmark = pytest.mark.usefixtures("shared_card")
BY_CACHE = {"context_servers": {"router": {"type": "kv_cache_aware"}}}


def wrapped(other, **outer):
    connectors = [{"kv_connector": "KVRelayConnector"}, {"kv_role": "kv_both"} | other]
    config = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": connectors},
    }
    return ["--kv-transfer-config", json.dumps(config | outer)]


@pytest.mark.skipif(DEVICE != "cpu", reason="NCCL takes a GPU for each rank")
def test_a_multiconnector_of_two_ranks():
    """vLLM's offloading needs a GPU. This one also has vLLM wait for every rank's word."""
    other = {
        "kv_connector": "BystanderConnector",
        "kv_connector_module_path": "tests.vllm.bystander",
    }
    ctx = {"tensor_parallel_size": 2, **flags(*wrapped(other))}
    gen = {"tensor_parallel_size": 2, **flags(*wrapped(other, kv_load_failure_policy="recompute"))}
    with pair(ctx, gen, **BY_CACHE) as cluster:
        (ctx,), (gen,), prompt = cluster.ctx, cluster.gen, fresh_prompt(4 * BLOCK + 1)
        assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
        assert gen.stats()["transfers"]["completed"] == 1
        wait_until(lambda: all(member["indexed_blocks"] for member in cluster.members()), "events")

        cluster.context_only(fresh_prompt(100))  # whose lease must end at its timeout
        cluster.inject("ctx.chunk", "error", count=1)  # which gen's outer policy makes good
        prompt = fresh_prompt(100)
        assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
        cluster.wait_clean()
        wait_until(lambda: not metric(ctx, "kv_cache_usage_perc"), "vLLM to free the blocks")

        ctx.signal(15)
        wait_until(lambda: cluster.members()[0]["state"] == "draining", "ctx to drain")


@pytest.mark.skipif(DEVICE == "cpu", reason="vLLM offloads only from a GPU")
def test_offloading_by_its_flag_and_in_a_multiconnector():
    offloading = {"kv_connector": "OffloadingConnector"}
    offloading["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 28}
    with pair(flags("--kv-offloading-size=0.25"), flags(*wrapped(offloading))) as cluster:
        check_pair(cluster)

        ctx, prompt = cluster.ctx[0], fresh_prompt(8 * BLOCK + 5)
        first = cluster.complete(prompt, max_tokens=1).tokens
        for server in cluster.workers:
            wait_until(lambda s=server: s.post("/reset_prefix_cache").body["success"])
        before = ctx.stats()["tokens"]["prefilled"]
        assert cluster.complete(prompt, max_tokens=1).tokens == first
        assert ctx.stats()["tokens"]["prefilled"] - before == 5, "the rest was offloaded"
        cluster.wait_clean()
