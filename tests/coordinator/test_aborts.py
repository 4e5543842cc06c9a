"""Scripted vLLM servers abort a request, in each of the ways that look like a finished answer."""

import json

import pytest

from kvrelay.http.server import json_response
from tests.coordinator.scripted_vllm import DONE, WHOLE
from tests.coordinator.test_vllm import CHAT, ROLE, chunk, delta, named

COMPLETIONS, MESSAGES, RESPONSES = "/v1/completions", "/v1/messages", "/v1/responses"
COUNTS = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 0}}
CONFIRMED = {"finish_confirmed": True}


def response(tokens, params=None):
    return {"status": "completed", "usage": {"output_tokens": tokens}, "kv_transfer_params": params}


def event(name, **data):
    text = json.dumps({"type": name} | data, separators=(",", ":"))
    return f"event: {name}\ndata: {text}\n\n".encode()


def message_end(tokens, reason):
    end = event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": tokens})
    return [end, *named("message_stop")]


def response_end(tokens, params=None):
    return [event("response.completed", response=response(tokens, params))]


def as_sent(answer):
    return answer if isinstance(answer, list) else json_response(answer)


def in_a_pause(gen, answer):
    async def pause(request):
        gen.pause()
        gen.resume("v1")
        return as_sent(answer)

    return pause


@pytest.mark.parametrize(
    ("path", "aborted"),
    [
        (COMPLETIONS, [DONE]),
        (COMPLETIONS, [COUNTS, DONE]),
        (CHAT, [ROLE, DONE]),
        (MESSAGES, [*named("message_start"), *message_end(0, "end_turn")]),
        (MESSAGES, {"type": "message", "usage": {"output_tokens": 5}}),
        (RESPONSES, [*named("response.created"), *response_end(0)]),
        (RESPONSES, response(0)),
        (RESPONSES, response(5)),
    ],
)
async def test_it_is_tried_again_and_the_client_sees_none_of_it(stage, path, aborted):
    await stage.start_vllm(max_retries=0)
    stage.gen[0].answers = [in_a_pause(stage.gen[0], aborted)]

    answer = await stage.post(path, {})

    assert (answer.parts, answer.attempts) == ([WHOLE], 2)


@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt": ["a", "b"]}])
async def test_a_choice_that_had_not_begun_is_not_lost(stage, fields):
    await stage.start_vllm(max_retries=0)
    choices = [delta(index, "stop", content="a") for index in (0, 1)]
    stage.gen[0].answers = [in_a_pause(stage.gen[0], [choices[0], DONE]), [*choices, DONE]]

    answer = await stage.complete(stream=True, **fields)

    assert (answer.parts, answer.text.count("[DONE]")) == (choices, 1)


async def test_a_retry_that_is_aborted_before_its_first_token_is_tried_again(stage):
    await stage.start_vllm(max_retries=2)
    stage.gen[0].answers = [[chunk("a")], [DONE], [chunk("ab", "length"), DONE]]
    assert (await stage.complete(stream=True)).tokens == list(b"ab")


@pytest.mark.parametrize(
    ("path", "end"), [(MESSAGES, message_end(5, None)), (RESPONSES, response_end(5))]
)
async def test_named_events_that_have_begun_end_with_an_error(stage, path, end):
    await stage.start_vllm()
    stage.gen[0].answers = [in_a_pause(stage.gen[0], [*named("text"), *end])]

    answer = await stage.post(path, {"stream": True})

    assert [part["type"] for part in answer.parts] == ["text", "error"]


@pytest.mark.parametrize(
    ("fields", "params", "is_paused"),
    [
        ({}, CONFIRMED, True),
        ({}, CONFIRMED | {"mrope_position_delta": -3}, True),
        ({"stop": "."}, None, True),
        ({}, None, False),
    ],
)
@pytest.mark.parametrize("form", [response, response_end])
async def test_a_whole_response_arrives_as_from_one_server(stage, form, fields, params, is_paused):
    await stage.start_vllm()
    [gen], sent = stage.gen, form(5, params)
    gen.answers = [in_a_pause(gen, sent) if is_paused else as_sent(sent)]

    answer = await stage.post(RESPONSES, fields)

    assert ([part.get("response", part) for part in answer.parts], answer.attempts) == (
        [response(5)],
        1,
    )
    assert (b"confirm_finish" in gen.legs[0].body) == ("stop" not in fields)
