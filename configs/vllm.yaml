# vLLM servers behind the coordinator, with kvrelay's hand-off and router. See docs/vllm.md.
#   kvrelay up -c configs/vllm.yaml            starts vLLM too, from this environment
#   kvrelay coordinator -c configs/vllm.yaml   for servers that you start yourself
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
roles: flexible   # hand a request off only where that gains. With `fixed`, every one is
max_seq_len: 4096
context_servers:
  urls: ["127.0.0.1:8001"]
  admin_urls: ["127.0.0.1:9001"]   # each server's kv_port
  router: {type: kv_cache_aware}
generation_servers:
  urls: ["127.0.0.1:8002"]
  admin_urls: ["127.0.0.1:9002"]
