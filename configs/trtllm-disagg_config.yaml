# In the form of TensorRT-LLM's disagg_config.yaml. Such a file loads with one warning
# that lists the keys that do not apply.
#   kvrelay up -c configs/trtllm-disagg_config.yaml
hostname: localhost
port: 8000
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: pytorch
disable_overlap_scheduler: true
context_servers:
  num_instances: 2
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  router:
    type: kv_cache_aware
  kv_cache_config:
    free_gpu_memory_fraction: 0.25
    enable_partial_reuse: false
    event_buffer_max_size: 1024
  cache_transceiver_config:
    backend: UCX
    max_tokens_in_buffer: 2048
    kv_transfer_timeout_ms: 30000
  urls:
    - "localhost:8001"
    - "localhost:8002"
generation_servers:
  num_instances: 1
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  max_batch_size: 32
  cuda_graph_config: null
  cache_transceiver_config:
    backend: UCX
  urls:
    - "localhost:8003"
