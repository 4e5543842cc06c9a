# SGLang servers behind the coordinator, with kvrelay's hand-off and router. See docs/sglang.md.
#   kvrelay up -c configs/sglang.yaml            starts SGLang too, from this environment
#   kvrelay coordinator -c configs/sglang.yaml   for servers that you start yourself
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: sglang
max_seq_len: 4096
context_servers:
  urls: ["127.0.0.1:8001"]
  admin_urls: ["127.0.0.1:9001"]   # each server's --disaggregation-bootstrap-port
  router: {type: kv_cache_aware}
generation_servers:
  urls: ["127.0.0.1:8002"]
  admin_urls: ["127.0.0.1:9002"]   # each server's KVRELAY_SIDE_PORT
