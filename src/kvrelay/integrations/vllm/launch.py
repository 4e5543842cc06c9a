"""Runs `vllm serve` as a section with `engine: vllm` describes it."""

import argparse
import json
import os
import ssl
import sys
from typing import Any, NoReturn

import msgspec

from kvrelay.core.config import ROLES, Role, WorkerConfig, cluster_secret
from kvrelay.core.errors import ConfigError
from kvrelay.integrations.launch import require_installed, server_arguments, server_environment
from kvrelay.integrations.vllm.settings import CONNECTOR, KV_ROLES, PROCESS_KEYS, TRANSCEIVER_KEYS

Json = dict[str, Any]


def serve(config: WorkerConfig, role: Role, port: int, pulls: bool, flexible: bool) -> NoReturn:
    """Become the vLLM server."""
    require_installed("vllm", "vLLM")
    python = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    argv = [*python, *arguments(config, role, port, pulls, flexible)]
    os.execve(sys.executable, argv, environment(config) | dict(os.environ) | visible_gpus(config))


def arguments(
    config: WorkerConfig, role: Role, port: int, pulls: bool = False, flexible: bool = False
) -> list[str]:
    """`engine_args` come last, and so have the last word."""
    flags: dict[str, object] = {
        "--tokenizer": config.tokenizer,
        "--tokenizer-revision": config.tokenizer_revision,
        "--generation-config": None if config.use_generation_config else "vllm",
        "--max-model-len": config.max_seq_len,
        "--max-num-batched-tokens": config.max_num_tokens or None,
        "--max-num-seqs": config.max_batch_size or None,
        "--tensor-parallel-size": config.tensor_parallel_size,
        "--pipeline-parallel-size": config.pipeline_parallel_size,
        "--data-parallel-size": config.data_parallel_size,
        "--block-size": (cache := config.kv_cache_config).tokens_per_block,
        "--disable-access-log-for-endpoints": "/health,/v1/models",
        "--middleware": f"{__package__}.guard.RequireSecret",
        "--enable-prompt-tokens-details": True,
        "--enable-scale-out": True,  # for the routes that tell a router a request's tokens
        "--no-enable-prefix-caching": not cache.enable_block_reuse,
        "--enforce-eager": not config.enable_cuda_graphs,
    }
    if tls := config.tls:
        flags |= {"--ssl-ca-certs": tls.ca_file, "--ssl-cert-reqs": ssl.CERT_REQUIRED.value}
    if cache.max_tokens:
        flags["--num-gpu-blocks-override"] = cache.max_tokens // cache.tokens_per_block + 1
    if config.device != "cpu":
        flags["--gpu-memory-utilization"] = cache.free_gpu_memory_fraction
    engine_args = config.engine_args
    if config.loads_connector:
        given, engine_args = _take_transfer_config(engine_args)
        ours = _transfer_config(config, role, port, pulls, flexible)
        flags["--kv-transfer-config"] = json.dumps(_completed(given, ours) if given else ours)
    if cache.kv_events_config.enable_kv_cache_events:  # for other routers
        flags["--kv-events-config"] = msgspec.json.encode(cache.kv_events_config).decode()
    return [
        "serve",
        config.model,
        *([f"--middleware={__package__}.api.Middleware"] if config.loads_connector else []),
        *server_arguments(config, port, flags),
        *engine_args,
    ]


def environment(config: WorkerConfig) -> dict[str, str]:
    variables = server_environment(config, "VLLM_HOST_IP")
    if secret := cluster_secret():
        variables["VLLM_API_KEY"] = secret
    return variables


def visible_gpus(config: WorkerConfig) -> dict[str, str]:
    """vLLM starts at its first GPU, so hide the others. `cuda:N` is the Nth that we can see."""
    if not (first := config.device.partition(":")[2]):
        return {}
    end = int(first) + config.num_ranks
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(end))))
    gpus = inherited.replace(",", " ").split()
    if end > len(gpus):
        raise ConfigError(f"cuda:{end - 1} is not among CUDA_VISIBLE_DEVICES={inherited}")
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[int(first) : end])}


def _transfer_config(
    config: WorkerConfig, role: Role, port: int, pulls: bool, flexible: bool
) -> Json:
    if not (side_port := config.side_port_of(port)):
        raise ConfigError(f"urls and admin_urls must give port {port} exactly one side port")
    transceiver = config.cache_transceiver_config
    extra = {key: msgspec.to_builtins(getattr(config, key)) for key in PROCESS_KEYS}
    extra |= {key: getattr(transceiver, key) for key in TRANSCEIVER_KEYS}
    roles = ROLES if pulls or flexible else (role,)  # any worker may lend a prefix
    kv_role = next(name for name, ours in KV_ROLES.items() if ours == roles)
    if role == "gen" and "ctx" in roles:  # it leaves the control port to a ctx on its host
        extra["control_port"] = 0
    borrows = pulls and (flexible or role == "ctx")  # it must then outlast a failed pull
    policy = "recompute" if borrows else transceiver.kv_load_failure_policy
    return CONNECTOR | {
        "kv_role": kv_role,
        "kv_port": side_port,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": extra,
    }


def _take_transfer_config(engine_args: list[str]) -> tuple[Json | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--kv-transfer-config", "--kv_transfer_config")
    try:
        found, others = parser.parse_known_args(engine_args)
        given = found.kv_transfer_config and msgspec.json.decode(
            found.kv_transfer_config, type=Json
        )
    except (argparse.ArgumentError, msgspec.DecodeError) as error:
        raise ConfigError(f"--kv-transfer-config in engine_args is not valid: {error}") from None
    return given, others


def _completed(given: Json, ours: Json) -> Json:
    """The user's own, in which our connector has what it does not set from the section."""
    extra = given.get("kv_connector_extra_config", {})
    if given.get("kv_connector") == "MultiConnector":
        children = [_completed(child, ours) for child in extra.get("connectors", ())]
        outer = {"kv_role": "kv_both", "kv_load_failure_policy": ours["kv_load_failure_policy"]}
        return outer | given | {"kv_connector_extra_config": extra | {"connectors": children}}
    if given.get("kv_connector") != ours["kv_connector"]:
        return given
    if given.get("kv_port", ours["kv_port"]) != ours["kv_port"]:
        raise ConfigError(
            f"kv_port in engine_args is {given['kv_port']}, but this server's side port is "
            f"{ours['kv_port']}: leave it out, and it is taken from admin_urls"
        )
    return ours | given | {"kv_connector_extra_config": ours["kv_connector_extra_config"] | extra}
