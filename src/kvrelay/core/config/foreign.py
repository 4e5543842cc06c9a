"""What TensorRT-LLM's disagg_config.yaml may hold beyond our settings, so that such a file loads.

The keys are the fields of its `DisaggServerConfig`, of `TorchLlmArgs` and the structs in it, and of
its routers' constructors. Those marked as former are no longer there, but are still in files.
"""

import logging
from collections.abc import Mapping
from typing import Any

from kvrelay.core.config import schema
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

_CLUSTER = """
    allow_request_chat_template bounded_replay_on_generation
    conversation_affinity_header_for_subagents disagg_coordinator_url gen_strip_message_history
    gen_tokids_ctxbytes node_id server_keep_alive_timeout subagent_affinity_scope
"""
_WORKER = """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
    batch_wait_timeout_iters batch_wait_timeout_ms batched_logits_processor checkpoint_format
    checkpoint_io_policy checkpoint_loader context_parallel_size cp_config cuda_graph_config
    custom_tokenizer decoding_config disable_mm_encoder disable_overlap_scheduler dwdp_config
    enable_attention_dp enable_autotuner enable_chunked_prefill enable_early_first_token_response
    enable_encoder_decoder_mixed_cuda_graph enable_energy_metrics enable_in_graph_sampling
    enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
    enable_lm_head_tp_in_adp enable_lora enable_low_latency_host_dispatch enable_min_latency
    enable_mla_skip_correction enable_resource_governor enable_speculative_beam_history_d2h
    encode_only encoder_cuda_graph_config encoder_max_batch_size encoder_max_num_tokens
    env_overrides force_dynamic_quantization garbage_collection_gen0_threshold
    gather_generation_logits generation_config gms_config gpus_per_node guided_decoding_backend
    iter_stats_max_iterations kv_cache_compression_config
    kv_connector_config layer_wise_benchmarks_config lora_config max_beam_width max_input_len
    max_stats_len mla_skip_correction_threshold mm_encoder_only model_kwargs
    moe_cluster_parallel_size moe_config moe_expert_parallel_size moe_tensor_parallel_size
    multimodal_config mx_config num_postprocess_workers num_serve_frontends nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_output_dir
    post_processor_hook postprocess_tokenizer_dir pp_partition
    prefill_capture_num_tokens prefill_cuda_graph_backend print_iter_log prometheus_metrics_config
    ray_placement_config ray_worker_extension_cls ray_worker_nsight_options reasoning_parser
    reorder_policy_config request_stats_max_iterations return_perf_metrics
    sampler_force_async_worker scheduler_config sleep_config sparse_attention_config
    speculative_config stream_interval telemetry_config tokenizer_mode
    torch_compile_config trust_remote_code use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm
    use_cute_dsl_blockscaling_bmm use_cute_dsl_blockscaling_mm use_fine_grained_sync
"""
_FORMER_WORKER = """
    build_config disable_flashinfer_sampling enable_tqdm fail_fast_on_attention_window_too_large
    free_gpu_memory_fraction pytorch_backend_config sampler_type use_cuda_graph
"""
_TRANSCEIVER = """
    enable_pipelined_transfer kv_cache_bounce_size_mb kv_transfer_poll_interval_ms
    kv_transfer_sender_future_timeout_ms max_tokens_in_buffer transceiver_runtime
"""
_FORMER_TRANSCEIVER = "max_num_tokens"
_CACHE = """
    attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
    cross_kv_cache_fraction disk_cache_path disk_cache_size disk_prefetch_num_reqs
    enable_kv_pool_rebalance enable_swa_scratch_reuse
    fp8_context_mla_kv_len_cap iteration_stats_interval kv_pool_rebalance_check_interval
    kv_pool_rebalance_cooldown_secs kv_pool_rebalance_min_sampled_kv_caches
    kv_pool_rebalance_moving_average_decay kv_pool_rebalance_ratio_threshold
    kv_pool_rebalance_target_ratio_update_interval mamba_ssm_cache_dtype mamba_ssm_philox_rounds
    mamba_ssm_stochastic_rounding mamba_state_cache_interval mamba_state_config max_gpu_total_bytes
    max_util_for_resume pool_ratio secondary_offload_min_priority sink_token_length
    use_kv_cache_manager_v2 use_uvm
"""
_FORMER_CACHE = "onboard_blocks"
_ROUTER = """
    custom_tokenizer hash_skip_count load_cap load_weight match_threshold max_batch_size
    max_num_tokens max_sessions model_path tokenizer_dir tokens_per_block track_routed_blocks
    use_harmony use_token_ids use_tokens
"""

FOREIGN_KEYS: dict[type, list[str]] = {
    schema.ClusterConfig: f"{_CLUSTER} {_WORKER} {_FORMER_WORKER}".split(),
    schema.WorkerConfig: f"{_WORKER} {_FORMER_WORKER}".split(),
    schema.TransceiverConfig: f"{_TRANSCEIVER} {_FORMER_TRANSCEIVER}".split(),
    schema.KVCacheConfig: f"{_CACHE} {_FORMER_CACHE}".split(),
    schema.KVEventsConfig: ["max_queue_size"],
    schema.RouterConfig: _ROUTER.split(),
    schema.MembershipConfig: ["minimal_instances"],
}

# These would change answers or access, so they cannot be ignored. Each has what to do instead.
_ADAPTERS = "use `engine: vllm`, with --enable-lora and --lora-modules in engine_args"
_TOKENIZER = "name a Hugging Face tokenizer in `tokenizer`"
_EXACT = "remove it, and accept the answers of the unchanged model"
_GENERATES = "remove it, since kvrelay only generates text"
_REMEDIES = {
    "lora_config": _ADAPTERS,
    "enable_lora": _ADAPTERS,
    "custom_tokenizer": _TOKENIZER,
    "tokenizer_mode": _TOKENIZER,
    "postprocess_tokenizer_dir": _TOKENIZER,
    "model_kwargs": "change the model's config.json, or give vLLM --hf-overrides in engine_args",
    "env_overrides": "set these variables in the worker's environment",
    "reasoning_parser": "give vLLM --reasoning-parser in engine_args",
    "batched_logits_processor": "use `engine: vllm`, with --logits-processors in engine_args",
    "post_processor_hook": "remove it, and do its work in a proxy in front of the coordinator",
    "encode_only": _GENERATES,
    "mm_encoder_only": _GENERATES,
    "force_dynamic_quantization": _EXACT,
    "sparse_attention_config": _EXACT,
    "kv_cache_compression_config": _EXACT,
    "sink_token_length": _EXACT,
    "mamba_ssm_cache_dtype": "give vLLM --mamba-ssm-cache-dtype in engine_args",
    "pytorch_backend_config": "move its kv_cache_dtype to kv_cache_config.dtype",
}

# By key: its values that we spell otherwise, and those for which we have only something near.
_SYNONYMS = {"load_format": {"0": "auto", "1": "dummy"}}
_SUBSTITUTES = {"load_format": {"gms": "auto"}, "type": {"conversation": "kv_cache_aware"}}


def translate(settings: Mapping[str, Any], struct: type, where: str) -> dict[str, Any]:
    """One struct's `settings`, with our values in place of TensorRT-LLM's."""
    ours = dict(settings)
    for key in _SUBSTITUTES.keys() & {key for key, value in ours.items() if value is not None}:
        theirs = str(ours[key]).lower()  # it reads both keys in any case
        ours[key] = _SYNONYMS.get(key, {}).get(theirs, theirs)
        if substitute := _SUBSTITUTES[key].get(theirs):
            log.warning("%s%s: using %s for TensorRT-LLM's %s", where, key, substitute, theirs)
            ours[key] = substitute
    if struct in (schema.ClusterConfig, schema.WorkerConfig) and ours.get("generation_config"):
        ours.setdefault(
            "use_generation_config", str(ours.pop("generation_config")).lower() == "auto"
        )
    if struct is schema.KVCacheConfig and isinstance(ours.get("dtype"), str):
        ours["dtype"] = ours["dtype"].lower()
    if struct is schema.KVEventsConfig and ours.get("publisher") == "null":
        ours |= {"publisher": None, "enable_kv_cache_events": False}
    if struct is schema.MembershipConfig and str(ours.get("cluster_uri")).startswith("http"):
        raise ConfigError(
            f"{where}cluster_uri: workers cannot register over HTTP, as TensorRT-LLM's can; "
            "give etcd://HOST:PORT, or list their urls"
        )
    return ours


def ignore(settings: Mapping[str, Any], engine: str) -> None:
    """Warn of foreign `settings`, which are by their paths, or refuse one that must not be lost."""
    for path, value in settings.items():
        *parents, key = path.split(".")
        if key in _REMEDIES and "router" not in parents and _has_effect(key, value, engine):
            raise ConfigError(f"{path} is TensorRT-LLM's, and cannot be honoured: {_REMEDIES[key]}")
    if settings:
        log.warning(
            "ignoring TensorRT-LLM settings that do not apply here: %s", ", ".join(settings)
        )


def _has_effect(key: str, value: Any, engine: str) -> bool:
    match key, value:
        case "reasoning_parser", _ if engine == "kvrelay":  # it finds the model's format by itself
            return False
        case "env_overrides", Mapping():  # TensorRT-LLM's own variables mean nothing here
            return not all(str(name).startswith(("TRTLLM_", "TLLM_")) for name in value)
        case "pytorch_backend_config", Mapping():
            value = value.get("kv_cache_dtype")
    return bool(value) and str(value).lower() not in ("auto", "slow", "false", "0")
