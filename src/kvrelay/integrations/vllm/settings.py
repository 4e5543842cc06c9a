"""Reads vLLM's configuration, and refuses what the connector cannot move."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.api.vllm import Publisher
from kvrelay.core.config import Role, TransceiverConfig, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError

ROLES: dict[str, Role] = {"kv_producer": "ctx", "kv_consumer": "gen"}

# The keys of kv_connector_extra_config. vLLM has its own place for the failure policy.
TRANSCEIVER_KEYS = tuple(
    key for key in TransceiverConfig.__struct_fields__ if key != "kv_load_failure_policy"
)
PROCESS_KEYS = (
    "hostname",
    "advertised_hostname",
    "allow_insecure_bind",
    "enable_fault_injection",
    "stall_timeout_ms",
)

_UNSUPPORTED_PARALLELISM = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "nnodes",
)
# Every layer keeps one row for each head and token of the whole prompt.
_MOVABLE_CACHES = ("FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec")


@dataclass(frozen=True)
class Settings:
    role: Role
    config: WorkerConfig
    side_port: int
    max_seq_len: int = 0
    publisher: Publisher | None = None
    max_batch_size: int = 1
    takes_adapters: bool = False


def read_settings(vllm_config: Any, kv_cache_config: Any) -> Settings:
    transfer = vllm_config.kv_transfer_config
    if transfer.kv_role not in ROLES:
        raise ConfigError(f"kv_role must be {' or '.join(ROLES)}, not {transfer.kv_role}")
    for name in _UNSUPPORTED_PARALLELISM:
        if (size := getattr(vllm_config.parallel_config, name)) > 1:
            raise ConfigError(f"kvrelay moves KV under tensor parallelism only; {name} is {size}")
    if vllm_config.model_config.enable_sleep_mode:
        raise ConfigError("enable_sleep_mode would take the KV cache away under a transfer")
    role, max_seq_len = ROLES[transfer.kv_role], vllm_config.model_config.max_model_len
    spec = _movable_spec(kv_cache_config.kv_cache_groups, max_seq_len)

    events, publisher = vllm_config.kv_events_config, None
    if events and events.enable_kv_cache_events and events.publisher == "zmq":
        publisher = Publisher(events.endpoint, events.replay_endpoint, spec.block_size)
    config = _worker_config(transfer.kv_connector_extra_config, role)
    return Settings(
        role,
        config,
        transfer.kv_port,
        max_seq_len,
        publisher,
        max_batch_size=vllm_config.scheduler_config.max_num_seqs,
        takes_adapters=vllm_config.lora_config is not None,
    )


def _worker_config(extra: Mapping[str, Any], role: Role) -> WorkerConfig:
    known = TRANSCEIVER_KEYS + PROCESS_KEYS
    if unknown := [key for key in extra if key not in known]:
        raise ConfigError(
            f"kv_connector_extra_config has no key {unknown[0]}; its keys are {', '.join(known)}"
        )
    settings = {key: value for key, value in extra.items() if key in PROCESS_KEYS}
    transceiver = {key: value for key, value in extra.items() if key in TRANSCEIVER_KEYS}
    return load_config(None, settings | {"cache_transceiver_config": transceiver}).section(role)


def _movable_spec(groups: list[Any], max_seq_len: int) -> Any:
    kinds = [type(group.kv_cache_spec).__name__ for group in groups]
    if len(kinds) != 1 or kinds[0] not in _MOVABLE_CACHES:
        raise ConfigError(
            f"kvrelay moves one group of attention layers with equal shapes; this model has {kinds}"
        )
    spec = groups[0].kv_cache_spec
    # The decoder computes the last prompt token again, whose window can reach a dropped block.
    if kinds == ["SlidingWindowSpec"] and spec.sliding_window < max_seq_len:
        raise ConfigError(
            f"every layer has a window of {spec.sliding_window} tokens, and vLLM drops the blocks "
            f"before it: set --max-model-len to {spec.sliding_window} or less"
        )
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        raise ConfigError("kvrelay cannot move a KV cache that packs tokens or heads together")
    return spec
