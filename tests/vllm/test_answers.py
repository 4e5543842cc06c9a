"""Through the coordinator, two servers answer as one does."""

import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import BLOCK, computed_tokens, fresh_prompt, loaded_tokens, rotate


@pytest.mark.parametrize("ctx", [0, 1], ids=["one rank", "two ranks"])
@pytest.mark.parametrize("length", [1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, 333])
def test_the_decoder_loads_the_prompt_and_gives_one_servers_answer(cluster, length, ctx):
    prompt, gen = fresh_prompt(length), cluster.gen[0]
    rotate(cluster, cluster.ctx[ctx], gen)
    loaded, computed = loaded_tokens(gen), computed_tokens(gen)
    prefilled = gen.stats()["tokens"]["prefilled"]

    reply = cluster.complete(prompt, max_tokens=16)

    reference = cluster.reference(prompt, max_tokens=16)
    assert (reply.tokens, reply.text) == (reference.tokens, reference.text)
    wait_until(lambda: loaded_tokens(gen) - loaded >= length - 1, "vLLM to count the load")
    assert computed_tokens(gen) == computed
    wait_until(gen.is_clean)
    assert gen.stats()["tokens"]["prefilled"] == prefilled  # it took the prefill's first token


def test_for_log_probabilities_the_decoder_computes_the_last_token_again(cluster):
    prompt, gen = fresh_prompt(100), cluster.gen[0]
    prefilled = gen.stats()["tokens"]["prefilled"]

    assert cluster.complete(prompt, logprobs=1).tokens == cluster.reference(prompt).tokens

    wait_until(gen.is_clean)
    assert gen.stats()["tokens"]["prefilled"] - prefilled == 1


def test_a_first_token_that_ends_the_answer_is_as_likely_as_any(cluster):
    """A decoder that drew again in that case would end only a quarter of them."""
    scores = cluster.reference("a", max_tokens=1, logprobs=2, return_tokens_as_token_ids=True)
    [top] = scores.body["choices"][0]["logprobs"]["top_logprobs"]
    level = {name.removeprefix("token_id:"): 50 - score for name, score in top.items()}
    ending = int(next(iter(level)))
    either = {"logit_bias": level, "stop_token_ids": [ending], "temperature": 1}

    calls = [cluster.coordinator.send("a", max_tokens=2, **either) for _ in range(200)]

    assert 72 < sum(call.reply().ok().tokens == [ending] for call in calls) < 128


def test_sixteen_at_once(cluster):
    prompts, gen = [fresh_prompt(1 + 19 * i) for i in range(16)], cluster.gen[0]
    computed, completed = computed_tokens(gen), gen.stats()["transfers"]["completed"]

    calls = [cluster.coordinator.send(p, stream=i % 2 == 0) for i, p in enumerate(prompts)]

    assert [call.reply().tokens for call in calls] == [cluster.reference(p).tokens for p in prompts]
    assert gen.stats()["transfers"]["completed"] - completed == 16
    assert computed_tokens(gen) - computed <= 16


def test_blocks_that_the_decoder_has_are_not_sent(cluster):
    def moved(prompt):
        reply = cluster.complete(prompt, return_timings=True)
        assert reply.tokens == cluster.reference(prompt).tokens
        return reply.body["choices"][0]["timings"]["transfer_bytes"]

    prefix = fresh_prompt(4 * BLOCK)
    assert moved(prefix + fresh_prompt(9)) == 5 * moved(prefix + fresh_prompt(9))


@pytest.mark.parametrize("stream", [False, True])
def test_chat(cluster, stream):
    messages = [{"role": "user", "content": "Où est la gare ? " * 5}]
    body = {"messages": messages, "temperature": 0, "max_completion_tokens": 12, "stream": stream}
    body |= {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}

    ours = cluster.coordinator.post("/v1/chat/completions", body)

    alone = cluster.gen[1].post("/v1/chat/completions", body)
    assert (ours.tokens, ours.text) == (alone.tokens, alone.text)
    assert ours.finish_reason == alone.finish_reason


def test_text_prompts_choices_and_usage(cluster):
    fields = {"n": 2, "logprobs": 1, "prompt": ["one prompt", "another"], "max_tokens": 3}
    body = {"top_k": 1, "ignore_eos": True, **fields}  # vLLM refuses n=2 at temperature 0

    ours = cluster.coordinator.post("/v1/completions", body).ok().body

    texts = [cluster.reference(prompt, max_tokens=3).text for prompt in fields["prompt"]]
    assert [choice["text"] for choice in ours["choices"]] == [texts[0]] * 2 + [texts[1]] * 2
    assert all(len(choice["logprobs"]["tokens"]) == 3 for choice in ours["choices"])
    assert (ours["usage"]["prompt_tokens"], ours["usage"]["completion_tokens"]) == (17, 12)
