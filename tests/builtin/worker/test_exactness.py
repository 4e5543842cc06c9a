"""Through the official client, ctx plus gen give transformers' own greedy tokens."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.testing.models import tiny_model
from tests.reference import reference_tokens

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

BLOCK, CHUNK = 8, 20
SETTINGS = {"max_num_tokens": CHUNK, "kv_cache_config": {"tokens_per_block": BLOCK}}
# One token, and either side of a block, a chunk, the tiny models' window of 24, and two chunks.
LENGTHS = [1, 2, *(n + off for n in (BLOCK, CHUNK, 24, 2 * CHUNK) for off in (-1, 0, 1)), 75]


def complete_at_once(cluster, prompts, max_tokens):
    def complete(prompt):
        reply = client.completions.create(
            model=cluster.config.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        return reply.choices[0].token_ids

    client = OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    with client, ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(complete, prompts))


def assert_gen_only_decoded(cluster, transfers):
    cluster.wait_clean()
    stats = cluster.gen[0].stats()
    assert (stats["tokens"]["prefilled"], stats["transfers"]["completed"]) == (0, transfers)


@pytest.mark.parametrize(
    ("family", "style"),
    [
        ("llama", "context_first"),
        ("qwen3", "generation_first"),
        ("mistral", "context_first"),
        ("gemma", "generation_first"),
    ],
)
def test_tiny_models_with_32_requests_at_once(start_kvrelay, tmp_path, family, style):
    model, rng = tiny_model(tmp_path, family), random.Random(0)
    cluster = start_kvrelay(model=model, schedule_style=style, **SETTINGS)
    prompts = [rng.choices(range(256), k=length) for length in [*LENGTHS, 90]]
    expected = reference_tokens(model, prompts, 10)
    # Each prompt twice, so that some of the 32 find their blocks in either worker's cache.
    assert complete_at_once(cluster, prompts * 2, 10) == expected * 2
    assert_gen_only_decoded(cluster, 32)


def test_a_request_that_sets_nothing_gets_what_generate_gives(start_kvrelay, tmp_path):
    model, prompt = tiny_model(tmp_path), list(b"abcabcabc")
    defaults = {"top_k": 1, "repetition_penalty": 1.3, "max_new_tokens": 15, "eos_token_id": 256}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    expected = AutoModelForCausalLM.from_pretrained(model).generate(torch.tensor([prompt]))
    cluster = start_kvrelay(model=model, chat_template="{{ messages[0].content }}")
    body = {"messages": [{"role": "user", "content": "abcabcabc"}], "return_token_ids": True}
    tokens = cluster.coordinator.post("/v1/chat/completions", body).tokens
    assert tokens == expected[0, len(prompt) :].tolist() != reference_tokens(model, [prompt], 15)[0]
    assert "top_k=1, repetition_penalty=1.3" in cluster.gen[0].log()


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models(start_kvrelay, model):
    cache = {"tokens_per_block": BLOCK, "max_tokens": 512}
    cluster = start_kvrelay(model=model, max_num_tokens=CHUNK, kv_cache_config=cache)
    text = (
        "On the third night of the storm the lighthouse keeper wrote in his log that the lamp had "
        "gone out twice, that the oil was running low, and that no ship had been seen since Monday."
    )
    tokens = AutoTokenizer.from_pretrained(model)(text).input_ids
    prompts = [tokens[-length:] for length in (1, BLOCK, CHUNK + 1)]
    assert complete_at_once(cluster, prompts, 5) == reference_tokens(model, prompts, 5)
    assert_gen_only_decoded(cluster, len(prompts))
