# Every key that the built-in engine takes, each off its default.
model: /models/llama-3-8b
served_model_name: llama
skip_tokenizer_init: true
hostname: 127.0.0.2
allow_insecure_bind: true
enable_fault_injection: true
max_body_bytes: 1048576
drain_timeout_ms: 30000
perf_metrics_max_requests: 16
log_level: warning
log_format: json
port: 8100
num_workers: 2
max_retries: 3
max_concurrent_requests: 100
worker_timeout_ms: 5000
schedule_style: generation_first
conditional_disagg_config: {max_local_prefill_length: 64}
disagg_cluster:
  cluster_uri: etcd://127.0.0.1:2379
  cluster_name: chat
  heartbeat_interval_sec: 1.5
  inactive_timeout_sec: 4
context_servers:
  urls: ["127.0.0.2:8001", "http://127.0.0.2:8002/"]
  router: {type: kv_cache_aware}
  advertised_hostname: ctx.example
  dtype: bfloat16
  device: cuda:1
  load_format: dummy
  max_num_tokens: 512
  max_seq_len: 4096
  max_batch_size: 8
  max_queue_size: 32
  tensor_parallel_size: 2
  num_threads: 3
  enable_cuda_graphs: false
  stall_timeout_ms: 9000
  cache_transceiver_config:
    kv_transfer_timeout_ms: 2000
    max_lease_ms: 7000
    queue_timeout_ms: 5000
    kv_load_failure_policy: recompute
    staging_mib: 64
    control_port: 8300
    ucx_port_range: 8200-8299
    allow_tcp: false
    allow_mapped_reads: false
  kv_cache_config:
    max_tokens: 16384
    free_gpu_memory_fraction: 0.5
    tokens_per_block: 16
    enable_block_reuse: false
    host_cache_size: 1073741824
    max_attention_window: [128, 4096]
    event_buffer_max_size: 1024
    kv_cache_event_hash_algo: v2_sha256
    poison_freed_blocks: true
    kv_events_config:
      enable_kv_cache_events: true
      publisher: zmq
      endpoint: tcp://127.0.0.1:6557
      replay_endpoint: tcp://127.0.0.1:6558
      buffer_steps: 100
      hwm: 1000
      topic: kv
generation_servers:
  router: {type: load_balancing}
