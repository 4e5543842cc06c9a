# Forms of YAML that a cluster's file could use: anchors, merge keys, empty values, quoted numbers,
# and YAML 1.1's ways to write booleans and integers.
engine: vllm
engine_args: [--seed, "7"]
served_model_name:
port: "8100"
enable_fault_injection: yes
enable_cuda_graphs: off
max_body_bytes: 0x100000
drain_timeout_ms: 30_000
worker_timeout_ms: 5.0e+3
cache_transceiver_config:
kv_cache_config: {tokens_per_block: 16}
context_servers: &worker
  max_batch_size: 8
  max_num_tokens: 512
  kv_cache_config:
generation_servers:
  <<: *worker
  max_batch_size: 32
  kv_cache_config: {tokens_per_block: null}
