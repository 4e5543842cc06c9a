"""The models and parallel layouts that the connector is tested on, each as one pair of servers."""

import json
from dataclasses import dataclass, field

WINDOW = 64


@dataclass
class Layout:
    """`model` is as for `default_model`. `ctx` and `gen` are their sections' own settings."""

    devices: tuple[str, ...]
    model: dict = field(default_factory=dict)
    both: dict = field(default_factory=dict)
    ctx: dict = field(default_factory=dict)
    gen: dict = field(default_factory=dict)


def flags(*given):
    return {"engine_args": list(given)}


def speculating(**config):
    return flags(f"--speculative-config={json.dumps({'num_speculative_tokens': 3} | config)}")


CPU, GPU, ANY = ("cpu",), ("cuda",), ("cpu", "cuda")

NO_PREFIX_CACHE = {"kv_cache_config": {"enable_block_reuse": False}}
N_GRAMS = speculating(method="ngram", prompt_lookup_max=2)
EAGLE = speculating(method="eagle", model="{model}", draft_load_config={"load_format": "dummy"})

FIVE_WINDOWS_TO_ONE = {
    "family": "gemma",
    "num_hidden_layers": 6,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "query_pre_attn_scalar": 64,
}
GPT_OSS = {
    "family": "gpt_oss",
    "hidden_size": 256,
    "intermediate_size": 256,
    "sliding_window": WINDOW,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that rounding cannot choose others
    "initializer_range": 0.08,
}
MAMBA_HYBRID = {
    "family": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.125,
    "hidden_size": 256,
    "mamba_n_heads": 8,
    "mamba_d_head": 64,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "initializer_range": 0.08,
}
QWEN3_NEXT = {
    "family": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 128,  # vLLM lengthens blocks until one can hold a state
    "num_key_value_heads": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
LATENT = {
    "family": "deepseek_v2",
    "first_k_dense_replace": 2,
    "hidden_size": 256,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_experts_per_tok": 1,
    "initializer_range": 0.08,
}

LAYOUTS = {
    "compiled": Layout(GPU, both={"enable_cuda_graphs": True}),  # as vLLM runs by default
    "blocks and back ends differ": Layout(
        GPU,
        ctx={"kv_cache_config": {"tokens_per_block": 16}},
        gen=flags("--attention-backend=TRITON_ATTN"),
    ),
    "mixed windows": Layout(ANY, FIVE_WINDOWS_TO_ONE),
    "gpt-oss": Layout(GPU, GPT_OSS),
    "all windows": Layout(ANY, {"family": "mistral", "sliding_window": WINDOW}),
    "mamba": Layout(GPU, MAMBA_HYBRID),  # on a CPU, vLLM fails on a prompt of several chunks
    "mamba without a prefix cache": Layout(CPU, MAMBA_HYBRID, NO_PREFIX_CACHE),
    "qwen3-next": Layout(GPU, QWEN3_NEXT, flags("--gdn-prefill-backend=triton")),
    "mla": Layout(GPU, LATENT),  # on a CPU, one server's answer depends on the rest of its batch
    "fp8": Layout(GPU, both=flags("--kv-cache-dtype=fp8", "--attention-backend=TRITON_ATTN")),
    "n-gram speculation": Layout(GPU, gen=N_GRAMS),
    "draft model": Layout(GPU, gen=speculating(method="draft_model", model="{model}")),
    "eagle": Layout(GPU, both=EAGLE),
}
