"""Streams of scripted vLLM servers that have the middleware."""

import json

import pytest

from tests.coordinator.scripted_vllm import DONE

PAUSE = [b""] * 20  # in which the coordinator passes on what it has


def mark(token):
    return b":[[%d],1],\n" % token


def chunk(text, finish_reason=None):
    choice = {"index": 0, "text": text, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"id": "reply", "choices": [choice]}).encode()


def named(name, **data):
    return b"event: %b\ndata: %b\n\n" % (name.encode(), json.dumps({"type": name, **data}).encode())


async def start(stage, first, second):
    await stage.start_vllm(gen=[{}, {}], schedule_style="context_first")
    answers = [first, second]
    for gen in stage.gen:
        gen.answers = answers  # whichever is asked first


def resumed_from(stage):
    asked = [
        leg["kv_transfer_params"].get("bookmarks", []) for gen in stage.gen for leg in gen.legs
    ]
    return [token for tokens, _ in max(asked, key=len) for token in tokens]


async def test_a_token_that_comes_with_an_abort_is_drawn_anew(stage):
    """Its log probabilities were never sent, and a replay has none."""
    cut = mark(1) + chunk("a") + mark(2) + chunk("b", "abort") + DONE
    whole = [chunk("z"), chunk("a"), chunk("c", "length"), DONE]
    aborted = [mark(0) + chunk("z"), *PAUSE, cut]
    await start(stage, aborted, [b": alive\n\n", *whole])

    answer = await stage.complete(stream=True)

    assert answer.text.encode() == b"".join(whole)
    assert resumed_from(stage) == [0, 1]


async def test_a_block_that_an_abort_has_closed_is_still_open_for_the_client(stage):
    def ending(reason):
        counts = {"input_tokens": 1, "output_tokens": 2}
        ended = named("message_delta", delta={"stop_reason": reason}, usage=counts)
        return [named("content_block_stop"), ended, named("message_stop")]

    begun = [named("message_start"), named("content_block_start"), named("content_block_delta")]
    more = named("content_block_delta", text="more")
    whole = [*begun, mark(2) + more, *ending("end_turn")]
    await start(stage, [mark(1) + begun[0], *begun[1:], *PAUSE, *ending(None)], whole)

    answer = await stage.post("/v1/messages", {"messages": [], "stream": True})

    assert answer.text.encode() == b"".join([*begun, more, *ending("end_turn")])


@pytest.mark.parametrize(
    ("fields", "asks"), [({}, "1"), ({"n": 2}, None), ({"stream": False}, None)]
)
async def test_only_the_coordinator_asks_for_bookmarks_and_only_for_one_answer(stage, fields, asks):
    await stage.start_vllm()

    await stage.complete(headers={"X-Kvrelay-Bookmarks": "mine"}, **{"stream": True} | fields)

    assert stage.gen[0].legs[0].headers.get("X-Kvrelay-Bookmarks") == asks
