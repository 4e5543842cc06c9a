# TensorRT-LLM's keys that a file could hold, under the path of their section.
? ''
: [allow_request_chat_template, bounded_replay_on_generation, disagg_coordinator_url, gen_strip_message_history,
  gen_tokids_ctxbytes, internal_request_auth_key, node_id, otlp_config, perf_metrics_output_dir, server_keep_alive_timeout,
  subagent_affinity_scope, attention_dp_config, attn_backend, backend, batch_wait_timeout_ms, cuda_graph_config,
  disable_overlap_scheduler, enable_attention_dp, enable_autotuner, enable_chunked_prefill, enable_iter_perf_stats,
  enable_iter_req_stats, free_gpu_memory_fraction, gpus_per_node, guided_decoding_backend, max_beam_width,
  max_input_len, moe_config, moe_expert_parallel_size, moe_tensor_parallel_size, num_instances, num_postprocess_workers,
  print_iter_log, pipeline_parallel_size, context_parallel_size, pytorch_backend_config, return_perf_metrics,
  scheduler_config, speculative_config, stream_interval, torch_compile_config, trust_remote_code, use_cuda_graph]
context_servers: [attention_dp_config, attn_backend, backend, batch_wait_timeout_ms, cuda_graph_config,
  disable_overlap_scheduler, enable_attention_dp, enable_autotuner, enable_chunked_prefill, enable_iter_perf_stats,
  enable_iter_req_stats, free_gpu_memory_fraction, gpus_per_node, guided_decoding_backend, max_beam_width,
  max_input_len, moe_config, moe_expert_parallel_size, moe_tensor_parallel_size, num_instances, num_postprocess_workers,
  print_iter_log, pipeline_parallel_size, context_parallel_size, pytorch_backend_config, return_perf_metrics,
  scheduler_config, speculative_config, stream_interval, torch_compile_config, trust_remote_code, use_cuda_graph]
cache_transceiver_config: [backend, enable_pipelined_transfer, kv_cache_bounce_size_mb, kv_transfer_poll_interval_ms,
  kv_transfer_sender_future_timeout_ms, max_tokens_in_buffer, transceiver_runtime]
kv_cache_config: [attention_dp_events_gather_period_ms, copy_on_partial_reuse, disk_cache_path, disk_cache_size,
  dtype, enable_partial_reuse, max_gpu_total_bytes, onboard_blocks, secondary_offload_min_priority,
  use_kv_cache_manager_v2]
kv_cache_config.kv_events_config: [max_queue_size]
router: [custom_tokenizer, hash_skip_count, load_cap, load_weight, match_threshold, max_batch_size,
  max_num_tokens, max_sessions, model_path, tokenizer_dir, tokens_per_block, track_routed_blocks, use_harmony,
  use_token_ids, use_tokens]
disagg_cluster: [minimal_instances]
