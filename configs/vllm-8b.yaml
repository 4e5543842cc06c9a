# vllm.yaml with fixed roles, Llama 3 8B's layers and random weights, for measuring with no download.
# Chats need a tokenizer, so the vocabulary is SmolLM2's. From the repository's root:
#
#   kvrelay bench latency -c configs/vllm-8b.yaml
#
# On a host without a network, add --tokenizer with a folder that has that tokenizer's files.
# Five servers run at once, each with 14 GiB of weights and 8 GiB of cache.
model: configs/vllm-8b
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
engine: vllm
load_format: dummy
device: cuda
max_seq_len: 32768
engine_args:
  - --kv-cache-memory-bytes=8589934592   # 65,536 tokens. Given this, servers start side by side
  - '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'   # nothing to compile
context_servers:
  urls: ["127.0.0.1:8001"]
  admin_urls: ["127.0.0.1:9001"]
  router: {type: kv_cache_aware}
generation_servers:
  urls: ["127.0.0.1:8002"]
  admin_urls: ["127.0.0.1:9002"]
