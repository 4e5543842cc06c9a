"""Reads vLLM's configuration, and refuses what the connector cannot move."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from kvrelay.core.config import Role, TransceiverConfig, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.http.sockets import affordable_legs
from kvrelay.integrations.vllm.groups import CacheGroup, Kind
from kvrelay.node.engine import Abilities

log = logging.getLogger(__name__)

KV_ROLES: dict[str, tuple[Role, ...]] = {
    "kv_producer": ("ctx",),
    "kv_consumer": ("gen",),
    "kv_both": ("ctx", "gen"),
}

# The keys of kv_connector_extra_config. vLLM has its own place for the failure policy.
TRANSCEIVER_KEYS = tuple(
    key for key in TransceiverConfig.__struct_fields__ if key != "kv_load_failure_policy"
)
PROCESS_KEYS = (
    "hostname",
    "advertised_hostname",
    "allow_insecure_bind",
    "tls",
    "enable_fault_injection",
    "stall_timeout_ms",
)
EXTRA_KEYS = TRANSCEIVER_KEYS + PROCESS_KEYS

CONNECTOR: dict[str, Any] = {
    "kv_connector": "KVRelayConnector",
    "kv_connector_module_path": __package__,
}

TESTED_VERSIONS = ("0.32", "0.36")

# Each rank then holds some of a layer's tokens, where a route has all.
_CONTEXT_PARALLELISM = ("decode_context_parallel_size", "prefill_context_parallel_size")


@dataclass(frozen=True, kw_only=True)
class Settings(Abilities):
    side_port: int = 0
    reuses_blocks: bool = True
    indexed_group: int = 0  # the cache group whose events tell which prefixes the server has
    indexed_block_size: int = 16
    tokens_per_free_block: float = 16  # at least, since each cache group takes blocks of its own
    stops_short: bool = False  # the prompt's last token is not handed off
    steps_with_others: bool = False  # data-parallel ranks that share experts wait for each other
    has_other_cache: bool = False  # another connector may keep KV outside the pool
    has_lone_rank: bool = False  # in the scheduler's process, and with this connector alone
    vocab_size: int = 0
    continues_answers: bool = False  # its sampler keeps no state that an answer's tokens lack
    masked_tokens: Sequence[int] = ()  # which it never samples
    has_older_runner: bool = True  # V1, in which a seed starts a generator, which is such a state


def read_settings(
    vllm_config: Any, groups: Sequence[CacheGroup], outer: Any, can_give: bool = True
) -> Settings:
    """Each data-parallel rank has ports of its own, which follow those of rank 0.

    `outer` is the --kv-transfer-config that vLLM itself obeys, which a MultiConnector hides.
    `can_give` is false for an engine core that has no queue for outputs between its steps.
    """
    transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
    model = vllm_config.model_config
    for name in _CONTEXT_PARALLELISM:
        if (size := getattr(parallel, name)) > 1:
            raise ConfigError(f"kvrelay cannot move KV that is split by token; {name} is {size}")
    if model.enable_sleep_mode:
        raise ConfigError("enable_sleep_mode would take the KV cache away under a transfer")
    if any(group.kind is Kind.STATE for group in groups) and vllm_config.speculative_config:
        raise ConfigError(
            "kvrelay does not move recurrent state under speculative decoding, where it has not "
            "been shown to give one server's answers"
        )
    if vllm_config.aux_output_config.enabled:
        raise ConfigError(
            "a hand-off does not carry the prompt's experts, which "
            "--enable-return-routed-experts would have the decoder report"
        )
    roles, rank = KV_ROLES[transfer.kv_role], parallel.data_parallel_index
    if not set(roles) <= set(
        KV_ROLES[outer.kv_role]
    ):  # by that, vLLM keeps blocks safe for transfers
        raise ConfigError(
            f"kvrelay's connector is a {transfer.kv_role} inside a {outer.kv_connector} that is "
            f"a {outer.kv_role}: make that one kv_both"
        )
    config = _worker_config(transfer.kv_connector_extra_config, roles[0])
    if config.cache_transceiver_config.control_port:
        config.cache_transceiver_config.control_port += rank
    has_other_cache = outer.kv_connector != CONNECTOR["kv_connector"]
    lends = "ctx" in roles and all(group.kind is not Kind.STATE for group in groups)
    indexed = next((index for index, group in enumerate(groups) if group.kind is Kind.FULL), 0)
    return Settings(
        config=config,
        roles=roles,
        side_port=transfer.kv_port + rank,
        reuses_blocks=vllm_config.cache_config.enable_prefix_caching,
        indexed_group=indexed,
        indexed_block_size=groups[indexed].block_size,
        tokens_per_free_block=1 / sum(1 / group.block_size for group in groups),
        max_seq_len=model.max_model_len,
        max_batch_size=vllm_config.scheduler_config.max_num_seqs,
        max_num_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        max_legs=affordable_legs(),  # this process has inherited its limit
        bounds_queue=False,
        takes_adapters=vllm_config.lora_config is not None,
        stops_short=any(group.kind is not Kind.FULL for group in groups),
        steps_with_others=parallel.data_parallel_size > 1,
        has_other_cache=has_other_cache,
        # Beside another connector, only vLLM's worker knows when both are done with a block.
        has_lone_rank=parallel.distributed_executor_backend == "uni" and not has_other_cache,
        vocab_size=model.get_vocab_size(),
        continues_answers=can_give
        and not (
            model.logits_processors
            or entry_points(group="vllm.logits_processors")
            or model.is_diffusion
            or model.return_sampling_mask
            or vllm_config.watermark_config
        ),
        masked_tokens=sorted(getattr(model, "masked_token_ids", None) or ()),  # from vLLM 0.36
        has_older_runner=not getattr(vllm_config, "use_v2_model_runner", True),  # 0.36 has only V2
        lends=lends,
        # Under the other policy, a pull that fails would fail its request.
        borrows=lends and "gen" in roles and outer.kv_load_failure_policy == "recompute",
    )


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        log.warning(
            "kvrelay's connector has not been tested with vLLM %s, only with %s",
            version,
            " and ".join(TESTED_VERSIONS),
        )


def _worker_config(extra: Mapping[str, Any], role: Role) -> WorkerConfig:
    if unknown := [key for key in extra if key not in EXTRA_KEYS]:
        known = ", ".join(EXTRA_KEYS)
        raise ConfigError(
            f"kv_connector_extra_config has no key {unknown[0]}; its keys are {known}"
        )
    settings = {key: value for key, value in extra.items() if key in PROCESS_KEYS}
    transceiver = {key: value for key, value in extra.items() if key in TRANSCEIVER_KEYS}
    return load_config(None, settings | {"cache_transceiver_config": transceiver}).section(role)
