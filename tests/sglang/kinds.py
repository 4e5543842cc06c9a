"""Kinds of request, and what of their replies must be the same on every server."""

import re

import pytest

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
LONG = " ".join(f"word{number}" for number in range(70))  # of several chunks
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False
TOOL = {"type": "function", "function": {"name": "check", "parameters": SCHEMA}}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
# The model's bytes are random, and SGLang decodes broken UTF-8 by how its steps were grouped.
ASCII = {"logit_bias": {str(token): -100 for token in range(128, 258)}}


def completion(prompt="Once upon a time", **fields):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    return COMPLETIONS, body | ASCII | fields


def chat(*turns, **fields):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
    return CHAT, {"messages": messages, "max_tokens": 8, "temperature": 0} | ASCII | fields


def generate(sampling=(), **fields):
    params = {"max_new_tokens": 8, "temperature": 0} | ASCII | dict(sampling)
    return GENERATE, {"sampling_params": params} | fields


KINDS = {
    "text": completion(),
    "token ids": completion(list(range(40, 90))),
    "one token in": completion([65]),
    "a whole page": completion(list(range(40, 56))),
    "several chunks": completion(LONG, logprobs=3),
    "one token out": completion(max_tokens=1),
    "a long answer": completion(max_tokens=70),
    "unicode": completion("Grüße, 世界 🌍"),
    "stream": completion(LONG, stream=True),
    "stream with usage": completion(**WITH_USAGE),
    "logprobs": completion(logprobs=5),
    "streamed logprobs": completion(logprobs=2, stream=True),
    "echo": completion(echo=True),
    "stop at the first token": completion(stop="!", logit_bias={"33": 100}),
    "stop token": completion(stop_token_ids=list(range(0, 128, 3)), max_tokens=40),
    "end of sequence at once": completion(logit_bias={"256": 100}),
    "min tokens": completion(logit_bias={"256": 100, "65": 50}, min_tokens=4),
    "top k of one": completion(temperature=1.5, top_k=1),
    "regex": completion(regex="[a-f]{5}[0-9]", logit_bias=None),
    "cache salt": completion(LONG, cache_salt="pepper"),
    "own id": completion(rid="mine"),
    "two choices": completion(n=2),
    "two choices, streamed": completion(n=2, **WITH_USAGE),
    "two prompts": completion(["One", LONG], logprobs=1),
    "two prompts of ids, twice": completion([[70, 71], [72, 73, 74]], n=2),
    "two prompts, streamed": completion(["One", "Two"], stream=True),
    "chat": chat("Hello"),
    "conversation": chat("Hello", "Hi", LONG),
    "chat, streamed": chat("Hello", **WITH_USAGE),
    "chat logprobs": chat("Hello", logprobs=True, top_logprobs=3),
    "chat with three choices": chat("Hello", n=3),
    "chat choices, streamed": chat("Hello", n=2, **WITH_USAGE),
    "chat continued": chat("Hello", "Well,", continue_final_message=True),
    "json schema": chat(
        "Hello",
        max_tokens=30,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ),
    "tools": chat("Hello", tools=[TOOL], tool_choice="none"),
    "generate": generate(text=LONG),
    "generate from ids": generate(input_ids=[70, 71, 72]),
    "generate, streamed": generate(text="Hello", stream=True),
    "generate logprobs": generate(text="Hello", return_logprob=True, top_logprobs_num=2),
    "tokenize": ("/tokenize", {"prompt": "Hello"}),
    "detokenize": ("/detokenize", {"tokens": [72, 105]}),
    "bad: too long": completion("x" * 2000),
    "bad: empty prompt": completion(""),
    "bad: temperature": completion(temperature=-1),
    "bad: no messages": (CHAT, {"messages": []}),
}

_VARIES = re.compile(
    r"id|created|cached_tokens.*|prompt_tokens_details"
    r"|.*(_ts|_time|_wait|_queue|latency|throughput)|after_prefill"
)


def essence(reply):
    """Without ids, times and the cache's counts, and with a stream's chunks joined."""
    if reply.body is not None:
        return reply.status, _plain(reply.body)
    *chunks, done = reply.events
    if "meta_info" in chunks[-1]:  # each has all so far
        return done, _plain(chunks[-1])
    joined = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            _extend(joined.setdefault(choice["index"], {}), choice)
    return done, _plain(joined), [_plain(chunk["usage"]) for chunk in chunks if chunk.get("usage")]


def _extend(whole, part):
    for name, value in part.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif isinstance(value, str | list):
            whole[name] = whole.get(name, value[:0]) + value
        elif value is not None:
            whole[name] = value


def _plain(value):
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if not _VARIES.fullmatch(str(k))}
    if isinstance(value, list):
        return list(map(_plain, value))
    return pytest.approx(value, abs=0.002) if isinstance(value, float) else value
