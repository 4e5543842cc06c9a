"""Tools, reasoning and structured output, through the official client and across the hand-off."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from kvrelay.core.ticket import new_id
from kvrelay.testing import Cluster
from tests.builtin.worker.scripted import ARGUMENTS, scripted_model


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima", "Pune"]
    days: Literal[1, 2, 3]


STRICT = openai.pydantic_function_tool(Weather)
TOOL = {"type": "function", "function": {**STRICT["function"], "strict": False}}
QUESTION = [{"role": "user", "content": "Will it rain?"}]
THINK = 271


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model, router = scripted_model(tmp_path_factory.mktemp("model")), {"type": "kv_cache_aware"}
    settings = {"kv_cache_config": {"tokens_per_block": 4}, "max_retries": 99, "secure": False}
    with Cluster(model=model, router=router, **settings) as cluster:
        yield cluster
        cluster.wait_clean()


@pytest.fixture(scope="module")
def chat(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


@pytest.fixture(scope="module")
def alone(cluster):
    with openai.OpenAI(base_url=f"{cluster.gen[0].url}/v1", api_key="none") as client:
        yield client.chat.completions


def streamed(chat, **fields):
    with chat.stream(model="any", messages=QUESTION, **fields) as stream:
        return stream.get_final_completion()


def parts(reply):
    return [
        (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", None),
            [
                (c.function.name, json.loads(c.function.arguments))
                for c in choice.message.tool_calls or ()
            ],
            choice.finish_reason,
        )
        for choice in reply.choices
    ]


CALLING = [("One moment.", "Ask first.", [("Weather", ARGUMENTS)], "tool_calls")]


def test_an_agent_calls_a_tool_and_answers_from_its_result(chat):
    reply = chat.create(model="any", messages=QUESTION, tools=[TOOL])
    assert parts(reply) == CALLING
    message = reply.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
    answer = chat.create(
        model="any",
        messages=[*QUESTION, message, result],
        tools=[TOOL],
        extra_body={"return_token_ids": True},
    )
    assert parts(answer) == [("It is sunny.", None, [], "stop")]
    prompt = bytes(token for token in answer.choices[0].prompt_token_ids if token < 256).decode()
    assert json.dumps({"arguments": ARGUMENTS, "name": "Weather"}) in prompt
    assert f"tool {message.tool_calls[0].id} Sun" in prompt


def test_the_tokenizers_end_of_sequence_ends_an_answer_though_the_config_names_another(cluster):
    reply = cluster.complete([0], logit_bias={256: 100}, ignore_eos=False)
    assert (reply.tokens, reply.finish_reason) == ([256], "stop")
    held_off = cluster.complete([0], logit_bias={256: 100}, ignore_eos=False, min_tokens=2)
    assert held_off.tokens.index(256) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": Weather},
        {"tools": [STRICT], "tool_choice": {"type": "function", "function": {"name": "Weather"}}},
    ],
    ids=["response_format", "tool_choice"],
)
def test_constrained_choices_are_one_workers_also_when_a_stream_is_resumed(
    cluster, chat, alone, fields
):
    fields = {"seed": 1, "n": 3, "logit_bias": {THINK: -100}, "temperature": 100, **fields}
    expected = parts(alone.parse(model="any", messages=QUESTION, **fields))
    assert len({repr(choice) for choice in expected}) > 1
    assert parts(chat.parse(model="any", messages=QUESTION, **fields)) == expected
    cluster.inject("gen.decode", "error", count=9)
    assert parts(streamed(chat, **fields)) == expected
    assert cluster.fired("gen.decode") == 9
    cluster.clear_faults()


def test_a_message_that_is_resumed_at_every_token_has_each_part_once(cluster, chat):
    cluster.inject("gen.decode", "error")
    chunks = list(chat.create(model="any", messages=QUESTION, tools=[TOOL], stream=True))
    assert cluster.fired("gen.decode") == len(chunks) - 2  # all but the role's and the last
    cluster.clear_faults()
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert parts(state.get_final_completion()) == CALLING


def test_the_client_parses_the_arguments_of_a_strict_tool(chat):
    reply = streamed(chat, tools=[STRICT])
    assert parts(reply) == CALLING
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == Weather(**ARGUMENTS)


def test_a_constraint_holds_from_ctxs_token_also_when_the_prompt_is_cached_whole(cluster):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": [7]}}}
    fields = {"response_format": schema, "cache_salt": new_id(), "min_tokens": 7}
    replies = [cluster.complete("1234567=", **fields) for _ in range(2)]
    assert [(reply.text, reply.finish_reason) for reply in replies] == [("[7]", "stop")] * 2
    assert replies[1].body["usage"]["prompt_tokens_details"]["cached_tokens"] >= 7


def test_a_first_token_that_breaks_gens_constraint_fails_that_request_alone(cluster):
    ticket = cluster.context_only("=")
    reply = cluster.generation_only("=", ticket, response_format={"type": "json_object"})
    assert (reply.status, "response_format" in reply.error["message"]) == (400, True)
    assert cluster.complete("=", max_tokens=2).text == "It is sunny."


def test_a_bad_schema_is_refused_before_the_stream_begins(chat):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="response_format"):
        chat.create(model="any", messages=QUESTION, response_format=schema, stream=True)
