"""OpenAI's generation settings, through the official client and across the hand-off."""

import math

import pytest
import torch
from openai import NotFoundError, OpenAI
from transformers import AutoModelForCausalLM

from kvrelay.core.ticket import new_id
from kvrelay.testing import default_model

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

EOS = 256
PROMPT = "A prompt that is longer than one block of thirty-two tokens"


def only(alphabet):
    """Settings under which the tiny model draws from these bytes alone, about evenly."""
    bias = {str(byte): 100 for byte in alphabet}
    return {"logit_bias": bias, "temperature": 5, "top_k": len(alphabet), "seed": 1}


class Client:
    def __init__(self, url, key):
        self.openai = OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def complete(self, prompt=PROMPT, stream=False, **fields):
        fields = {"temperature": 0, "max_tokens": 12, "return_token_ids": True, **fields}
        create = self.openai.completions.create
        reply = create(model="tiny", prompt=prompt, stream=stream, extra_body=fields)
        return list(reply) if stream else reply

    def choice(self, prompt=PROMPT, **fields):
        return self.complete(prompt, **fields).choices[0]


@pytest.fixture
def relay(kvrelay_cluster):
    with (client := Client(kvrelay_cluster.url, "none")).openai:
        yield client


@pytest.fixture
def alone(kvrelay_cluster):
    ctx = kvrelay_cluster.ctx[0]
    with (client := Client(ctx.url, ctx.secret)).openai:
        yield client


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 2, "top_k": 5},
        {"temperature": 1, "presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 2},
    ],
)
def test_a_seeded_sample_is_the_same_as_on_one_worker(relay, alone, settings):
    draws = [relay.choice(seed=seed, **settings).token_ids for seed in (1, 2)]
    assert draws == [alone.choice(seed=seed, **settings).token_ids for seed in (1, 2)]
    assert draws[0] != draws[1]


def test_gen_penalises_the_token_that_ctx_picked(relay):
    bias = {str(byte): 100 for byte in range(12)}
    tokens = relay.choice(logit_bias=bias, repetition_penalty=5).token_ids
    assert sorted(tokens) == list(range(12))


@pytest.mark.parametrize("start", [0, 5], ids=["across the hand-off", "across tokens"])
def test_a_stop_string_ends_the_text_before_any_of_it_is_sent(relay, start):
    settings = only(b"abcdefgh")
    text = relay.choice(**settings).text
    stop = text[start : start + 3]
    expected = text[: text.index(stop)]

    whole = relay.complete(stop=["never", stop], **settings)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "stop")
    assert whole.usage.completion_tokens == len(expected) + 3
    chunks = [chunk.choices[0] for chunk in relay.complete(stream=True, stop=stop, **settings)]
    assert "".join(chunk.text for chunk in chunks) == expected
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["stop"]


def test_characters_split_over_tokens_arrive_whole(relay):
    chunks = relay.complete(stream=True, max_tokens=24, **only("é".encode()))
    tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert "é" in text
    assert text == bytes(tokens).decode(errors="replace")


@pytest.mark.parametrize("min_tokens", [0, 1, 4])
def test_min_tokens_holds_off_the_end(relay, min_tokens):
    choice = relay.choice(logit_bias={EOS: 100}, min_tokens=min_tokens)
    assert (choice.token_ids.index(EOS), choice.finish_reason) == (min_tokens, "stop")


def test_each_choice_of_each_prompt_has_its_own_transfer(relay, alone, kvrelay_cluster):
    def transfers():
        return kvrelay_cluster.gen[0].stats()["transfers"]["completed"]

    before, prompts = transfers(), [PROMPT, "short"]
    fields = {"n": 3, "temperature": 1, "seed": 7, "ignore_eos": True}
    reply = relay.complete(prompts, **fields)
    tokens = [choice.token_ids for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert tokens == [choice.token_ids for choice in alone.complete(prompts, **fields).choices]
    assert len(set(map(tuple, tokens))) == transfers() - before == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT) + 5, 72)


def test_logprobs_are_the_models_own_from_the_first_token_on(relay):
    choice = relay.choice(logprobs=3, max_tokens=4, ignore_eos=True)
    model = AutoModelForCausalLM.from_pretrained(default_model())
    with torch.no_grad():
        logits = model(torch.tensor([[*PROMPT.encode(), *choice.token_ids[:-1]]])).logits
    expected = logits[0, -4:].log_softmax(-1).topk(3).values.tolist()
    logprobs = choice.logprobs
    assert logprobs.token_logprobs == pytest.approx([row[0] for row in expected], abs=1e-3)
    for top, row in zip(logprobs.top_logprobs, expected, strict=True):
        assert sorted(top.values(), reverse=True) == pytest.approx(row, abs=1e-3)


def scores_of(tokens):
    """transformers' log probabilities of all tokens at each place after the first."""
    model = AutoModelForCausalLM.from_pretrained(default_model())
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def test_echo_scores_a_cached_prompt_on_ctx(relay, kvrelay_cluster):
    def prefilled_on_gen():
        return kvrelay_cluster.gen[0].stats()["tokens"]["prefilled"]

    prompt, before = PROMPT * 5, prefilled_on_gen()
    plain = relay.choice(prompt, max_tokens=2)
    choice = relay.choice(prompt, max_tokens=2, echo=True, logprobs=1)
    assert (choice.text, prefilled_on_gen()) == (prompt + plain.text, before)
    tokens, logprobs = [*prompt.encode(), *plain.token_ids], choice.logprobs
    rows = scores_of(tokens)
    own = [None, *rows[range(len(rows)), tokens[1:]].tolist()]
    assert logprobs.token_logprobs == pytest.approx(own, abs=1e-3)
    best = [top and max(top.values()) for top in logprobs.top_logprobs]
    assert best == pytest.approx([None, *rows.amax(-1).tolist()], abs=1e-3)
    assert logprobs.tokens[: len(prompt)] == list(prompt)
    assert logprobs.text_offset[: len(prompt) + 1] == list(range(len(prompt) + 1))


def test_echo_without_output_gives_a_prompt_of_ids_as_text(relay):
    reply = relay.complete([list("é!".encode()), [65]], max_tokens=0, echo=True, logprobs=0)
    assert [(c.text, c.finish_reason) for c in reply.choices] == [("é!", "length"), ("A", "length")]
    assert reply.choices[1].logprobs.token_logprobs == [None]
    assert reply.usage.completion_tokens == 0


@pytest.mark.parametrize(("repeats", "count"), [(1, 2), (27, 20)], ids=["sent", "too many to send"])
def test_prompt_logprobs_have_vllms_form(relay, repeats, count):
    messages = [{"role": "user", "content": PROMPT * repeats}]
    fields = {"prompt_logprobs": count, "return_token_ids": True, "max_tokens": 1}
    chat = relay.openai.chat.completions.with_raw_response
    reply = chat.create(model="tiny", messages=messages, extra_body=fields).http_response.json()
    tokens, (first, *scored) = reply["choices"][0]["prompt_token_ids"], reply["prompt_logprobs"]
    assert (first, len(scored)) == (None, len(tokens) - 1)
    for token, entries, row in list(zip(tokens[1:], scored, scores_of(tokens), strict=True))[-9:]:
        ranked = row.argsort(descending=True).tolist()
        ranks = {str(other): ranked.index(other) + 1 for other in [token, *ranked[:count]]}
        assert {other: entry["rank"] for other, entry in entries.items()} == ranks
        assert entries[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)


def test_a_stream_that_is_resumed_echoes_its_prompt_once(relay, kvrelay_cluster):
    def stream():
        chunks = relay.complete(stream=True, echo=True, logprobs=0, ignore_eos=True)
        choices = (chunk.choices[0] for chunk in chunks)
        return [(c.text, c.logprobs.tokens, c.logprobs.text_offset) for c in choices]

    whole = stream()
    kvrelay_cluster.inject("gen.decode", "error", count=1)
    assert (stream(), kvrelay_cluster.fired("gen.decode")) == (whole, 1)


def test_each_choice_of_a_stream_opens_with_its_role_in_index_order(relay):
    settings = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "n": 3}
    settings |= {"logprobs": True, "max_tokens": 4, "extra_body": only(b"abcdefgh")}
    with relay.openai.chat.completions.stream(**settings) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        choices = stream.current_completion_snapshot.choices
    openings = [(c.index, c.delta.role, c.delta.content, c.logprobs) for c in chunks[:3]]
    assert openings == [(index, "assistant", "", None) for index in range(3)]
    for choice in choices:
        assert [entry.token for entry in choice.logprobs.content] == list(choice.message.content)


def test_a_model_is_retrieved_by_its_id(relay):
    (listed,) = relay.openai.models.list().data
    assert relay.openai.models.retrieve(listed.id) == listed
    with pytest.raises(NotFoundError):
        relay.openai.models.retrieve("another/model")


def test_cached_tokens_counts_reuse_and_never_transferred_blocks(relay):
    def cached(salt):
        return relay.complete(cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert [cached(salt := new_id()), cached(salt), cached(new_id())] == [0, 32, 0]


def test_a_streamed_chat_with_text_parts_logprobs_and_usage(relay, alone):
    settings = {"model": "tiny", "max_completion_tokens": 6, "extra_body": only(b"abcdefgh")}
    whole = alone.openai.chat.completions.create(
        messages=[{"role": "user", "content": "Hello"}], **settings
    )
    *chunks, last = relay.openai.chat.completions.create(
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        stream=True,
        stream_options={"include_usage": True},
        logprobs=True,
        top_logprobs=2,
        **settings,
    )
    choices = [chunk.choices[0] for chunk in chunks[1:]]  # after the role
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    text = whole.choices[0].message.content
    assert "".join(choice.delta.content for choice in choices) == text
    assert "".join(entry.token for entry in entries) == text
    assert all(len(e.top_logprobs) == 2 and -math.inf < e.logprob < 0 for e in entries)
    assert (choices[-1].finish_reason, last.choices) == ("length", [])
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        whole.usage.prompt_tokens,
        6,
    )


@pytest.mark.parametrize("handed_off", [False, True])
def test_a_resumed_stream_repeats_and_loses_nothing(kvrelay_cluster, handed_off):
    cluster, fields = kvrelay_cluster, {"max_tokens": 10, "stop": "éé!", **only("é".encode())}
    whole = cluster.reference(PROMPT, stream=True, **fields)
    texts = [event["choices"][0]["text"] for event in whole.events[:-1]]
    for cut in 1, 4, 9, 10:
        resumed = {"resume": whole.tokens[:cut], **fields}
        if handed_off:
            rest = cluster.generation_only(
                PROMPT, cluster.context_only(PROMPT, **resumed), **resumed
            )
        else:
            rest = cluster.gen[0].complete(PROMPT, **resumed)
        assert (rest.tokens, rest.text) == (whole.tokens[cut:], "".join(texts[cut:]))
        assert (rest.finish_reason, rest.body["usage"]["completion_tokens"]) == ("length", 10)
