"""Clusters of real vLLM servers, and what vLLM's own metrics say of them."""

import json
import os
import random
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.integrations.vllm import launch
from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_port
from kvrelay.testing import Cluster, Server, wait_until

DEVICE = os.environ.get("KVRELAY_TEST_DEVICE", "cpu")  # scripts/test-vllm-gpu sets it
BLOCK = 32
TIMEOUT = 4 if DEVICE == "cpu" else 6  # kv_transfer_timeout_ms, in seconds
FORKING = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for the routes that pause a server and update it
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled first
    "TORCH_COMPILE_DISABLE": "1",  # or the first request for logprobs waits a minute for g++
    "UCX_NET_DEVICES": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "KVRELAY_CLUSTER_SECRET": os.urandom(16).hex(),
}


class VllmCluster(Cluster):
    def stop(self):
        if (folder := os.environ.get("KVRELAY_TEST_LOGS")) and (logs := self.logs(100_000)):
            test = re.sub(r"\W+", "-", os.environ["PYTEST_CURRENT_TEST"].split("::")[-1])
            Path(folder, f"{test}{self.coordinator.port}.log").write_text(logs)
        super().stop()


def vllm_cluster(env=None, **settings):
    usual = {
        "max_seq_len": 1024,
        "enable_cuda_graphs": False,
        "worker_timeout_ms": 20_000,  # a starting server takes whole cores from the others
    }
    return VllmCluster(engine="vllm", env=ENVIRONMENT | (env or {}), fork=False, **usual | settings)


def on_a_shared_card(section, cache_bytes=64 << 20):
    """The size of the cache is given, so that servers can start side by side."""
    if DEVICE == "cpu":
        return section
    flags = [f"--kv-cache-memory-bytes={cache_bytes}", "--gpu-memory-utilization=0.02"]
    return {**section, "engine_args": [*flags, *section.get("engine_args", ())]}


def pair(ctx=None, gen=None, count=1, more_gens=(), cache_bytes=64 << 20, env=(), **settings):
    """A ctx that prefills in several chunks, and a gen, each with its own settings."""
    usual = {
        "device": DEVICE,
        "dtype": "float32" if DEVICE == "cpu" else "bfloat16",
        "max_retries": 0,
        "max_num_tokens": 128,
        "max_batch_size": 16,
        "cache_transceiver_config": {"kv_transfer_timeout_ms": 1000 * TIMEOUT},
    }
    # Either spares a server one import of vLLM, which is a good part of its time to start.
    env = dict(env) | ({"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if DEVICE == "cpu" else FORKING)
    if gen and gen.get("enable_cuda_graphs"):
        env = env | {"TORCH_COMPILE_DISABLE": "0"}
    ctx, gen = ([on_a_shared_card(own or {}, cache_bytes)] * count for own in (ctx, gen))
    gen += [on_a_shared_card(own, cache_bytes) for own in more_gens]
    return vllm_cluster(env, ctx=ctx, gen=gen, **usual | settings)


def serve_by_hand(server, *flags, **transfer):
    """Run `vllm serve` itself, with more flags and with changes to its --kv-transfer-config."""
    section, key = server.launch.config.section(server.role), "--kv-transfer-config="
    arguments = [
        key + json.dumps(json.loads(flag[len(key) :]) | transfer) if flag.startswith(key) else flag
        for flag in launch.arguments(section, server.role, server.port)
    ]
    argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments, *flags]
    with server.launch.log_file.open("a") as log:
        env = launch.environment(section) | server.launch.env
        return launcher.execute(argv, env=env, output=log.fileno())


@contextmanager
def with_plain_server(cluster):
    """Starts the cluster, and beside it a server with its first gen's flags but no connector."""
    gen = cluster.gen[0]
    section, log_file = gen.launch.config.generation_servers, gen.launch.log_file.with_stem("plain")
    ours = "--kv-transfer", "--port", "--middleware"
    kept = [f for f in launch.arguments(section, "gen", gen.port) if not f.startswith(ours)]
    env = launch.environment(section) | gen.launch.env
    with reserve_port() as holder, log_file.open("w") as log:
        url = f"http://127.0.0.1:{(port := holder.getsockname()[1])}"
        argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", *kept, f"--port={port}"]
        plain = Server("gen", "plain", url, url)
        plain.process = launcher.execute(argv, env=env, output=log.fileno())
        try:
            with cluster:
                wait_until(lambda: plain.is_healthy() or not plain.process.running, timeout=1800)
                assert plain.is_healthy(), log_file.read_text()
                yield plain
        finally:
            plain.kill()


def kvrelay(*arguments):
    argv = [sys.executable, "-m", "kvrelay", *arguments]
    done = subprocess.run(argv, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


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
