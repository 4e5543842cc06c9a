# A model of Llama 3 8B's shape with seeded random weights, for measuring without a download.
# Both workers share one GPU, and take about 24 GiB each. From the repository's root:
#
#   kvrelay up -c configs/llama-3-8b.yaml
#   curl 127.0.0.1:8000/v1/completions -H 'Content-Type: application/json' \
#     -d '{"prompt": [1, 2, 3], "max_tokens": 8}'
model: configs/llama-3-8b
load_format: dummy
skip_tokenizer_init: true   # prompts are token ids, and choices carry token_ids
dtype: bfloat16
device: cuda
kv_cache_config:
  max_tokens: 49152         # 128 KiB a token: 6 GiB
context_servers:
  urls: ["127.0.0.1:8001"]
  enable_cuda_graphs: false # it only prefills
generation_servers:
  urls: ["127.0.0.1:8002"]
