"""Clusters of real vLLM servers on the CPU, and what vLLM's own metrics say of them."""

import os
import random

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.testing import Cluster, wait_until

BLOCK = 32
TIMEOUT = 4  # kv_transfer_timeout_ms, in seconds
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # or the first request for logprobs waits a minute for g++
    "UCX_NET_DEVICES": "lo",
    "KVRELAY_CLUSTER_SECRET": os.urandom(16).hex(),
}


def vllm_cluster(env=None, **settings):
    usual = {
        "max_seq_len": 1024,
        "enable_cuda_graphs": False,
        "worker_timeout_ms": 20_000,  # a starting server takes whole cores from the others
    }
    return Cluster(engine="vllm", env=ENVIRONMENT | (env or {}), fork=False, **usual | settings)


def fresh_prompt(length):
    """Unseeded, so that no server has it cached."""
    return random.choices(range(32, 127), k=length)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.get("/metrics").ok().body)
    samples = [s for family in families for s in family.samples if s.name == f"vllm:{name}"]
    assert samples, f"vLLM has no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def usage(server):
    return metric(server, "kv_cache_usage_perc")


def loaded_tokens(server):
    return metric(server, "prompt_tokens_by_source_total", source="external_kv_transfer")


def computed_tokens(server):
    return metric(server, "prompt_tokens_by_source_total", source="local_compute")


def rotate(cluster, *workers):
    """Leave only these in the coordinator's rotation."""
    for worker in cluster.workers:
        worker.call("DELETE" if worker in workers else "POST", "/drain").reply().ok()
    wanted = ["serving" if worker in workers else "draining" for worker in cluster.workers]
    wait_until(lambda: [member["state"] for member in cluster.members()] == wanted, "the rotation")
