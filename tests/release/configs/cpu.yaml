# One prefill and one decode worker on a CPU.
#   kvrelay up -c configs/cpu.yaml
# or, in three terminals and in any order:
#   kvrelay ctx -c configs/cpu.yaml
#   kvrelay gen -c configs/cpu.yaml
#   kvrelay coordinator -c configs/cpu.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
port: 8000
kv_cache_config:
  max_tokens: 8192
context_servers:
  urls: ["127.0.0.1:8001"]
generation_servers:
  urls: ["127.0.0.1:8002"]
