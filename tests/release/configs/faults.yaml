# A cluster to try faults on. Never turn fault injection on where it serves users.
#   export KVRELAY_CLUSTER_SECRET=$(openssl rand -hex 16)
#   kvrelay up -c configs/faults.yaml &
#   kvrelay chaos --url 127.0.0.1:8000 --requests 100 --concurrency 4 --kinds ctx.send:drop --rate 0.1
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32                     # so that answers can be compared token for token
enable_fault_injection: true
max_retries: 2
cache_transceiver_config:
  kv_transfer_timeout_ms: 3000
kv_cache_config:
  max_tokens: 8192
  poison_freed_blocks: true        # a read of a freed block then gives NaN
context_servers:
  urls: ["127.0.0.1:8001"]
generation_servers:
  urls: ["127.0.0.1:8002"]
