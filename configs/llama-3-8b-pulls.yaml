# llama-3-8b.yaml with ctx routed by cache, so that it pulls a conversation's last answer from gen.
#
#   kvrelay bench serve -c configs/llama-3-8b-pulls.yaml --turns 4 --input-tokens 512 --output-tokens 512
model: configs/llama-3-8b
load_format: dummy
skip_tokenizer_init: true
dtype: bfloat16
device: cuda
kv_cache_config:
  max_tokens: 49152
context_servers:
  urls: ["127.0.0.1:8001"]
  enable_cuda_graphs: false
  router: {type: kv_cache_aware, enable_prefix_pulls: always}  # to time pulls on a slow link too
generation_servers:
  urls: ["127.0.0.1:8002"]
