import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.builtin.openai.chat import for_template
from kvrelay.builtin.openai.requests import ChatRequest, CompletionRequest, parse_request
from kvrelay.core.errors import BadRequest
from kvrelay.http.json_limits import (
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_TOKEN_IDS,
    MAX_VALUES,
    count_values,
)

TRICKY = st.text('"\\[]{},:u', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=10,
)
CHAT = b'{"messages": [{"role": "user", "content": "x"}], %b}'


def parse(body):
    shape = ChatRequest if b'"messages"' in body[:20] else CompletionRequest
    return parse_request(body, shape)


def size(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + (sum(map(size, value)) or 1) if isinstance(value, list) else 1


@given(VALUES)
def test_values_are_counted_whatever_the_strings_hold(value):
    assert count_values(json.dumps(value).encode(), MAX_VALUES) == size(value)


@pytest.mark.parametrize("item", [b"[]", b"{}", b'""', b"0.5", b"null"])
@pytest.mark.parametrize("field", [b'"chat_template_kwargs": {"x": [%b]}', b'"unheard_of": [%b]'])
def test_too_many_values_are_refused_wherever_they_are(field, item):
    with pytest.raises(BadRequest, match=f"{MAX_VALUES} values|{MAX_CONTAINERS} arrays"):
        parse(CHAT % field % b",".join([item] * 330_000))


def test_values_hidden_in_the_arguments_of_past_calls_count_together():
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 30_000)}}
    with pytest.raises(BadRequest, match="too many values"):
        for_template([{"role": "assistant", "tool_calls": [call]}] * 4)


def test_token_ids_have_a_limit_of_their_own():
    def prompt(count):
        return b'{"prompt": [[%b]]}' % b",".join([b"1"] * count)

    assert len(parse(prompt(MAX_TOKEN_IDS)).prompt[0]) == MAX_TOKEN_IDS
    with pytest.raises(BadRequest, match=f"{MAX_TOKEN_IDS} token ids"):
        parse(prompt(MAX_TOKEN_IDS + MAX_VALUES))


@pytest.mark.parametrize("spacing", [None, 1])
def test_a_prompt_that_is_decoded_in_slices_is_the_same(spacing):
    ids = [number * 7919 % 200_003 for number in range(MAX_VALUES + 1)]
    for prompt in ids, [ids, [5]]:
        request = parse(json.dumps({"prompt": prompt, "seed": 3}, indent=spacing).encode())
        assert (request.prompt, request.seed) == (prompt, 3)
    with pytest.raises(BadRequest, match=rf"prompt\[{len(ids)}\]"):
        parse(json.dumps({"prompt": [*ids, -1]}, indent=spacing).encode())


def test_depth_is_limited_and_brackets_in_text_are_not():
    def nested(depth):
        return CHAT % b'"x": %b' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    assert parse(nested(MAX_DEPTH)).messages
    with pytest.raises(BadRequest, match=f"{MAX_DEPTH} levels"):
        parse(nested(MAX_DEPTH + 1))
    text = '\\"[{,' * MAX_VALUES
    assert parse(json.dumps({"prompt": text}).encode()).prompt == text


@pytest.mark.parametrize(
    "text",
    [rb"\ud800", rb"\uD83D and on", rb"\udc00", rb"\ud83d\u0041", rb"\ud83d\ude42\\\ude42"],
)
@pytest.mark.parametrize(
    "body", [b'{"prompt": "%b"}', CHAT % b'"stop": ["%b"]', CHAT % b'"tools": [{"%b": 1}]']
)
def test_a_lone_surrogate_is_named(body, text):
    with pytest.raises(BadRequest, match=r"\(byte \d+\) is a lone surrogate"):
        parse(body % text)


@pytest.mark.parametrize("padding", [0, *range((1 << 20) - 24, (1 << 20) - 11, 6)])
def test_a_pair_and_an_escaped_backslash_are_not_blamed(padding):
    with pytest.raises(BadRequest, match="truncated"):
        parse(b'{"prompt": "' + b" " * padding + rb"\ud83d\ude42\\ud800")
