# Two workers of each role, with each prompt routed to those that hold its prefix.
#   kvrelay up -c configs/cache-aware.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_retries: 2
schedule_style: generation_first   # send each prefill chunk while the next is computed
conditional_disagg_config:
  max_local_prefill_length: 32     # gen prefills by itself when it lacks no more than this
kv_cache_config:
  max_tokens: 8192
  host_cache_size: 536870912       # evicted blocks move to 512 MiB of host memory
context_servers:
  urls: ["127.0.0.1:8001", "127.0.0.1:8002"]
  router: {type: kv_cache_aware}
  max_num_tokens: 512
generation_servers:
  urls: ["127.0.0.1:8003", "127.0.0.1:8004"]
  router: {type: kv_cache_aware}
