"""The kinds of request that a serving team sends, and how two replies to one are compared."""

import base64
import io
import itertools
from dataclasses import dataclass

import pytest

from tests.vllm.assistant import NAME
from tests.vllm.servers import DEVICE

ROUNDING = 1e-3 if DEVICE == "cpu" else 0.05  # of a log probability, in float32
TAG = "@@"  # stands for a text that differs with each test, so that no server has the prompt cached
ASK = f"{TAG} Steps:\n\n1. go to the station\n2. ask « où est la gare ? » and wait for the answer"
USER = [{"role": "user", "content": ASK}]
GREEDY = {"model": NAME, "temperature": 0}

# A random model never ends a free string, so every value has few choices.
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Look it up", "parameters": WEATHER, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": '{"city": "Oslo", "warm": false}'}
SPOKEN_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def png(colour):
    from PIL import Image

    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def with_images(*colours, text=ASK):
    urls = [{"url": f"data:image/png;base64,{png(colour)}"} for colour in colours]
    images = [{"type": "image_url", "image_url": url} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


@dataclass
class Kind:
    path: str
    body: dict
    loads: int  # hand-offs that the decoder must collect
    status: int
    shows: str  # must be in the reply, to prove that the feature is at work


def _route(path, **usual):
    def kind(loads=1, status=200, shows="", **fields):
        body = {name: value for name, value in (GREEDY | usual | fields).items() if value != ...}
        return Kind(path, body, loads if status == 200 else 0, status, shows)

    return kind


completion = _route("/v1/completions", prompt=ASK, max_tokens=12)
chat = _route("/v1/chat/completions", messages=USER, max_tokens=12)
messages = _route("/v1/messages", messages=USER, max_tokens=12)
responses = _route("/v1/responses", input=ASK, max_output_tokens=16)

generate = _route("/inference/v1/generate", temperature=..., cache_salt=TAG, token_ids=[50] * 70)

_ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER, "strict": True}]
_PNG = {"type": "base64", "media_type": "image/png", "data": png("green")}
_SAMPLED = {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "seed": 7}

KINDS = {
    "text": completion(),
    "no model": completion(model=...),
    "default length": completion(max_tokens=...),
    "one token": completion(max_tokens=1),
    "token ids": completion(prompt=[*range(40, 110)], cache_salt=TAG, return_token_ids=True),
    "batch": completion(3, prompt=[ASK, f"{TAG} short", f"{TAG} {ASK}"]),
    "batch of ids": completion(2, prompt=[[50] * 40, [60] * 70], cache_salt=TAG),
    "batch with a repeat, and n": completion(2, prompt=[ASK, ASK], n=2, **_SAMPLED),
    "n": completion(n=3, **_SAMPLED),
    "seed": completion(**_SAMPLED, min_p=0.01),
    "penalties": completion(presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.3),
    "logprobs": completion(logprobs=3, shows="top_logprobs"),
    "echo": completion(echo=True, shows="station"),
    "echo with logprobs": completion(0, echo=True, logprobs=1, max_tokens=0),
    "stop string": completion(logit_bias={"120": 100}, stop="xxx", shows="'stop_reason': 'xxx'"),
    "stop string kept": completion(
        logit_bias={"120": 100}, stop=["xx"], include_stop_str_in_output=True, shows="xx"
    ),
    "stop token": completion(logit_bias={"65": 100}, stop_token_ids=[65], shows="65"),
    "min_tokens": completion(logit_bias={"256": 100}, min_tokens=5),
    "special tokens": completion(logit_bias={"257": 100}, skip_special_tokens=False, shows="start"),
    "allowed tokens": completion(allowed_token_ids=[97, 98]),
    "bad words": completion(logit_bias={"120": 100}, bad_words=["x"]),
    "truncated": completion(truncate_prompt_tokens=40, cache_salt=TAG),
    "truncated to fit": completion(0, prompt=ASK * 30, truncate_prompt_tokens=-1),
    "regex": completion(structured_outputs={"regex": "[0-9]{3}-[a-c]{2}"}, prompt=f"{ASK}</think>"),
    "adapter": completion(model="sql", shows="sql"),
    "unknown fields": completion(never_heard_of={"a": [1, 2.5, None]}, user="someone"),
    "chat": chat(),
    "chat to its end": chat(max_tokens=..., logit_bias={"256": 6}),
    "max_completion_tokens": chat(max_tokens=..., max_completion_tokens=5),
    "conversation": chat(
        messages=[
            {"role": "system", "content": ASK},
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": "Hi", "reasoning": "Greet."},
            {"role": "user", "content": "Again"},
        ],
        return_prompt_text=True,
        shows="Greet.",
    ),
    "template arguments": chat(
        chat_template_kwargs={"mood": "!"}, return_prompt_text=True, shows="[assistant!]"
    ),
    "continued message": chat(
        messages=[*USER, {"role": "assistant", "content": "First"}],
        continue_final_message=True,
        add_generation_prompt=False,
    ),
    "chat with n": chat(n=2, logprobs=True, top_logprobs=2, **_SAMPLED),
    "chat token ids": chat(return_token_ids=True, shows="prompt_token_ids"),
    "tool on offer": chat(tools=TOOLS),
    "tool parsed": chat(
        tools=TOOLS,
        structured_outputs={"choice": [SPOKEN_CALL]},
        stop="</tool_call>",  # a second call would be cut short, and then neither is parsed
        include_stop_str_in_output=True,
        max_tokens=90,
        shows="tool_calls",
    ),
    "tool required": chat(
        tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=90, shows="city"
    ),
    "tool named": chat(
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "weather"}},
        max_tokens=90,
        shows="city",
    ),
    "tool history": chat(
        tools=TOOLS,
        tool_choice="none",
        messages=[
            *USER,
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Snow"},
        ],
    ),
    "JSON object": chat(response_format={"type": "json_object"}, shows="{"),
    "JSON schema": chat(
        response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}},
        max_tokens=60,
        shows="warm",
    ),
    "choice": chat(structured_outputs={"choice": ["yes", "yes!"]}, shows="yes"),
    "reasoning": chat(**THINKING, allowed_token_ids=[120], shows="'reasoning': 'xxx"),
    "reasoning hidden": chat(**THINKING, include_reasoning=False),
    "reasoning effort": chat(reasoning_effort="low"),
    "image": chat(messages=with_images("red"), cache_salt=TAG),
    "two images": chat(messages=with_images("blue", "red"), cache_salt=TAG),
    "image and adapter": chat(messages=with_images("red"), model="sql", cache_salt=TAG),
    "chat with adapter": chat(model="sql", shows="sql"),
    "priority and salt": chat(priority=0, cache_salt="tenant"),
    "messages": messages(),
    "messages with system": messages(system="Be brief.", stop_sequences=["zz"], top_k=5),
    "messages with a tool": messages(
        tools=_ANTHROPIC_TOOLS,
        tool_choice={"type": "tool", "name": "weather"},
        max_tokens=90,
        shows="tool_use",
    ),
    "messages with thinking": messages(**THINKING, shows="thinking"),
    "messages with an image": messages(
        messages=[{"role": "user", "content": [{"type": "image", "source": _PNG}]}], cache_salt=TAG
    ),
    "messages with adapter": messages(model="sql"),
    "responses": responses(),
    "responses with instructions": responses(instructions="Be brief.", input=USER, store=False),
    "responses with a tool": responses(
        tools=[{"type": "function", **FUNCTION}],
        tool_choice={"type": "function", "name": "weather"},
        max_output_tokens=90,
        shows="function_call",
    ),
    "responses with a schema": responses(
        text={"format": {"type": "json_schema", "name": "w", "schema": WEATHER}},
        max_output_tokens=60,
    ),
    "responses with reasoning": responses(**THINKING, shows="reasoning_text"),
    "responses cut to fit": responses(0, input=ASK * 30, truncation="auto"),
    "tokens": generate(sampling_params={"max_tokens": 9, "temperature": 0}, request_id="mine"),
    "tokens with n": generate(sampling_params={"max_tokens": 9, "n": 2, "logprobs": 1, **_SAMPLED}),
    "unknown model": chat(status=404, model="nobody"),
    "unknown model in messages": messages(status=404, model="nobody"),
    "prompt too long": chat(status=400, messages=USER * 40),
    "output too long": chat(status=400, max_tokens=5000),
    "bad temperature": completion(status=400, temperature=-1),
    "bad n": completion(status=400, n=0),
    "bad prompt in a batch": completion(status=400, prompt=[ASK, ASK * 40]),
    "no messages": chat(status=400, messages=...),
    "untrusted template": chat(status=400, chat_template="{{ 1 }}"),
    "unknown tool": chat(
        status=400, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}}
    ),
    "unknown response": responses(status=404, previous_response_id="resp_none"),
}
# vLLM does not stream these, or gives their stream another status.
WHOLE_KINDS = {
    "prompt_logprobs": completion(0, prompt_logprobs=2, shows="decoded_token"),
    "chat prompt_logprobs": chat(0, prompt_logprobs=1, shows="decoded_token"),
    "tokens with prompt_logprobs": generate(
        0, sampling_params={"max_tokens": 2, "temperature": 0, "prompt_logprobs": 1}
    ),
    "bad token": completion(status=400, prompt=[999_999]),
    "beam search": completion(0, use_beam_search=True, n=2, max_tokens=4),
}

_IDS_AND_TIMES = {
    *("id", "call_id", "item_id", "request_id", "signature", "created", "created_at"),
    "system_fingerprint",  # identifies the server's flags, which include the connector
}
_CACHE_COUNTS = {
    *("cached_tokens", "cached_tokens_per_turn", "created_cache_tokens", "cache_write_tokens"),
    *("cache_read_input_tokens", "cache_creation_input_tokens"),
}
_NOISE = _IDS_AND_TIMES | _CACHE_COUNTS


def counts_of(value):
    """Every `usage` in a reply's body or events, in order."""
    if isinstance(value, list):
        return [usage for item in value for usage in counts_of(item)]
    if not isinstance(value, dict):
        return []
    return [value["usage"]] if value.get("usage") else counts_of(list(value.values()))


def content_of(reply):
    """All of a reply but its ids, times and cache counts, and where its stream was cut up."""
    if reply.body is not None:
        return _without_noise(reply.body)
    # In a stream, vLLM counts the first part of a character only if it shares a chunk with text.
    events = _without_noise(reply.events, _NOISE | {"reasoning_tokens"})
    if isinstance(events[0], dict) and "type" in events[0]:
        for event in events:
            event.pop("sequence_number", None)
        runs = itertools.groupby(events, lambda event: (event["type"], event.get("index")))
        return [_joined(list(run), only=("delta", "logprobs")) for _, run in runs]
    by_choice = {}
    for event in events:
        index = event != "[DONE]" and next((c["index"] for c in event.get("choices", ())), None)
        by_choice.setdefault(str(index), []).append(event)
    return {index: _joined(chunks, only=("choices",)) for index, chunks in by_choice.items()}


def _joined(parts, only=None):
    """Strings and lists are concatenated. A chunk's one choice or tool call is merged instead."""
    parts = [part for part in parts if part is not None]
    if not parts or not isinstance(parts[0], dict):
        return parts
    whole = {}
    for name in {name for part in parts for name in part}:
        values = [part[name] for part in parts if part.get(name) is not None]
        grows = values and name != "type" and (only is None or name in only)
        if not grows or isinstance(values[0], int):
            whole[name] = [value for value, _ in itertools.groupby(values)]
        elif name in ("choices", "tool_calls"):
            whole[name] = _joined([item for value in values for item in value])
        elif isinstance(values[0], dict):
            whole[name] = _joined(values)
        elif isinstance(values[0], list):
            whole[name] = [item for value in values for item in value]
        else:
            whole[name] = "".join(values)
    return whole


def _without_noise(value, noise=_NOISE):
    if isinstance(value, list):
        return [_without_noise(item, noise) for item in value]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:  # Anthropic's input_tokens leave these out
        cached = value["cache_read_input_tokens"] + value.get("cache_creation_input_tokens", 0)
        value = value | {"input_tokens": value["input_tokens"] + cached}
    return {name: _without_noise(item, noise) for name, item in value.items() if name not in noise}


def approximately(value):
    """A logit's last digits depend on how the prompt was cut into steps."""
    if isinstance(value, dict):
        return {name: approximately(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=ROUNDING) if isinstance(value, float) else value
