"""Each kind of model and of layout, as a pair beside a plain server."""

import pytest

from kvrelay.testing import default_model
from tests.sglang.kinds import completion, essence
from tests.sglang.servers import fresh_prompt, sglang_cluster, with_plain_server
from tests.vllm.updates import YARN

LATENT = {
    "family": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 16,
    "rope_parameters": YARN | {"rope_theta": 10000},  # SGLang has no other on a CPU
}
WINDOWS = {"family": "gemma2", "head_dim": 64, "sliding_window": 48}
WINDOWS |= {"hidden_act": "gelu_pytorch_tanh"}
WINDOWS |= {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0]}  # for a pool of their own
# SGLang's attention in plain torch has no MLA, and misreads a pool of windows.
ON_TRITON = "--attention-backend=triton", "--triton-attention-num-kv-splits=1"


def pages(size):
    return {"kv_cache_config": {"tokens_per_block": size}}


# The model, and the settings of ctx and of gen.
LAYOUTS = {
    "two ranks to one, and other pages": ({"head_dim": 64}, {"tensor_parallel_size": 2}, pages(1)),
    "one rank to two": ({"head_dim": 64}, pages(64), {"tensor_parallel_size": 2}),
    "latent attention": (LATENT, {}, {}),
    "mixed windows": (WINDOWS, {}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout):
    model, ctx, gen = LAYOUTS[layout]
    cluster = sglang_cluster(
        [ctx],
        [gen],
        flags=ON_TRITON if model in (LATENT, WINDOWS) else (),
        model=str(default_model(**model)),
        cache_transceiver_config={"kv_transfer_timeout_ms": 120_000},
    )
    with with_plain_server(cluster) as plain:
        long = fresh_prompt(333)
        for prompt in long[:1], long[:47], long[:64], long, long:
            request = completion(prompt, logprobs=3, max_tokens=4)
            replies = (each.post(*request, timeout=600) for each in (cluster.coordinator, plain))
            assert essence(next(replies).ok()) == essence(next(replies))
        cluster.inject("ctx.chunk", "error", count=1)
        assert cluster.complete(fresh_prompt(100)).code == "kv_transfer_failed"
        cluster.complete(fresh_prompt(20), max_tokens=2).ok()
        cluster.wait_clean()
        groups = cluster.members()[0]["layout"]["groups"]
    assert [bool(group["window"]) for group in groups] == [False] + [True] * (model is WINDOWS)
    assert groups[0]["heads"] == (1 if model is LATENT else 2)
