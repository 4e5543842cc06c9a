"""Runs SGLang's server as a section with `engine: sglang` describes it."""

import logging
import os
import runpy
import sys

import msgspec

from kvrelay.core.config import Role, WorkerConfig, cluster_secret
from kvrelay.integrations.launch import require_installed, server_arguments, server_environment
from kvrelay.integrations.sglang import BACKEND

# The node takes the events itself. They hold prompts, and 0.5.17 cannot make a `null` publisher.
_EVENTS = '{"publisher": "zmq", "endpoint": "inproc://kvrelay", "buffer_steps": 1}'


def serve(config: WorkerConfig, role: Role, port: int) -> None:
    """In this process, so that no command line shows the secret."""
    require_installed("sglang", "SGLang")
    os.environ.update(environment(config, port))
    sys.argv[1:] = [*handoff_arguments(config, role, port), *arguments(config, port)]
    if secret := cluster_secret():
        sys.argv += f"--api-key={secret}", f"--admin-api-key={secret}"
        logs_its_arguments = logging.getLogger("sglang.srt.entrypoints.engine")
        logs_its_arguments.addFilter(lambda record: secret not in record.getMessage())
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


def handoff_arguments(config: WorkerConfig, role: Role, port: int) -> list[str]:
    flags = [
        f"--disaggregation-mode={'prefill' if role == 'ctx' else 'decode'}",
        f"--disaggregation-transfer-backend={BACKEND}",
        f"--disaggregation-bootstrap-port={config.side_port_of(port)}",
    ]
    if config.router.type == "kv_cache_aware":
        flags.append(f"--kv-events-config={_EVENTS}")
        flags += ["--disaggregation-decode-enable-radix-cache"] * (role == "gen")
    return flags


def arguments(config: WorkerConfig, port: int) -> list[str]:
    """`engine_args` come last, and so have the last word."""
    cache, (device, _, gpu) = config.kv_cache_config, config.device.partition(":")
    graphs = None if config.enable_cuda_graphs else "disabled"
    flags = {
        "--model-path": config.model,
        "--device": None if device == "auto" else device,
        "--base-gpu-id": gpu or None,
        "--tokenizer-path": config.tokenizer,
        "--sampling-defaults": "model" if config.use_generation_config else "openai",
        "--context-length": config.max_seq_len,
        "--chunked-prefill-size": config.max_num_tokens or None,
        "--max-running-requests": config.max_batch_size or None,
        "--tp-size": config.tensor_parallel_size,
        "--page-size": cache.tokens_per_block,
        "--max-total-tokens": cache.max_tokens,
        "--mem-fraction-static": None if device == "cpu" else cache.free_gpu_memory_fraction,
        "--cuda-graph-backend-decode": graphs,
        "--cuda-graph-backend-prefill": graphs,
        "--log-level-http": "warning",  # the coordinator asks for its health four times a second
        "--enable-cache-report": True,
        "--enable-metrics": True,
        "--disable-radix-cache": not cache.enable_block_reuse,
    }
    return [*server_arguments(config, port, flags), *config.engine_args]


def environment(config: WorkerConfig, port: int) -> dict[str, str]:
    defaults = server_environment(config, "SGLANG_HOST_IP")
    # Or /health would take a second and run a request, where the node knows of a stall.
    defaults["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
    settings = msgspec.json.encode(config).decode()
    ours = {"KVRELAY_SETTINGS": settings, "KVRELAY_SIDE_PORT": str(config.side_port_of(port))}
    return defaults | dict(os.environ) | ours
