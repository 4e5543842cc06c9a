"""The API as the official client uses it, across a real hand-off."""

import openai
import pytest

pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated"),
    pytest.mark.kvrelay(
        context_servers={"router": {"type": "kv_cache_aware"}}, env={"KVRELAY_API_KEY": "key"}
    ),
]

PROMPT = "The hand-off never leaks, hangs or corrupts. " * 2
CHAT = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
SAMPLED = {"model": "any", "seed": 3, "temperature": 0.9, "top_p": 0.95, "max_tokens": 24}
SAMPLED |= {"presence_penalty": 0.5, "extra_body": {"top_k": 50, "min_tokens": 24}}


@pytest.fixture
def clients(kvrelay_cluster):
    """Of the coordinator, and of one worker alone."""
    alone = kvrelay_cluster.gen[0]
    with (
        openai.OpenAI(base_url=f"{kvrelay_cluster.url}/v1", api_key="key") as relayed,
        openai.OpenAI(base_url=f"{alone.url}/v1", api_key=alone.secret) as plain,
    ):
        yield relayed, plain


def test_seeded_choices_of_a_batch_equal_one_workers(clients):
    relayed, plain = (
        client.completions.create(prompt=[PROMPT, "é"], n=2, logprobs=2, **SAMPLED)
        for client in clients
    )
    assert len({choice.text for choice in relayed.choices}) == 4
    for ours, theirs in zip(relayed.choices, plain.choices, strict=True):
        assert (ours.text, ours.logprobs.tokens) == (theirs.text, theirs.logprobs.tokens)
        assert ours.logprobs.text_offset == theirs.logprobs.text_offset
        assert ours.logprobs.token_logprobs == pytest.approx(
            theirs.logprobs.token_logprobs, abs=1e-3
        )
    assert (relayed.usage.prompt_tokens, relayed.usage.completion_tokens) == (len(PROMPT) + 2, 96)


def test_a_chat_stream_adds_up_to_one_workers_reply(clients):
    relayed, plain = clients
    settings = {"messages": CHAT, "n": 2, "logprobs": True, "top_logprobs": 2, **SAMPLED}
    whole = plain.chat.completions.create(**settings)
    *chunks, last = relayed.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **settings
    )
    for choice in whole.choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * 24
        assert [piece.finish_reason for piece in pieces] == [None] * 24 + ["length"]
        raw = [entry.bytes for piece in pieces[1:] for entry in piece.logprobs.content]
        assert raw == [entry.bytes for entry in choice.logprobs.content]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_errors_reach_the_client_as_its_own_exceptions(clients):
    relayed, _ = clients
    with pytest.raises(openai.BadRequestError, match="token id 9999"):
        relayed.completions.create(model="any", prompt=[9999])
    with pytest.raises(openai.AuthenticationError):
        relayed.with_options(api_key="wrong").models.list()
    assert len(relayed.models.list().data) == 1
