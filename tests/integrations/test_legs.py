"""The coordinator's legs, against a scripted server that speaks as vLLM does."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from kvrelay.api import Server, json_response, listen
from kvrelay.coordinator.service import Coordinator
from kvrelay.core.config import load_config
from tests.coordinator.stage import Stage

USAGE = {"prompt_tokens": 1, "completion_tokens": 4, "total_tokens": 5}


@pytest.fixture
async def stage():
    """`stage.answers` has each decode's chunks, where None is a lost connection."""

    async def health(http):
        return web.Response()

    async def complete(http):
        stage.legs.append(leg := await http.json())
        if leg["kv_transfer_params"].get("do_remote_decode"):
            choice = {"index": 0, "text": "a", "finish_reason": "length"}
            return json_response({"choices": [choice], "kv_transfer_params": {"theirs": 1}})
        response, chunks = web.StreamResponse(), stage.answers.pop(0)
        await response.prepare(http)
        for number, text in enumerate(chunks, 1):
            if text is None:
                return response
            choice = {"index": 0, "text": text, "token_ids": list(text.encode())}
            choice["finish_reason"] = "length" if number == len(chunks) else None
            await response.write(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode())
        await response.write(b"data: %b\n\n" % json.dumps({"usage": USAGE}).encode())
        return response

    async with Stage() as stage:
        stage.legs, server = [], Server(load_config())
        server.route("GET", "/health", health)
        server.route("POST", "/v1/completions", complete)
        await server.start(vllm := listen(server.config, 0))
        stage.push_async_callback(server.stop)
        url = f"127.0.0.1:{vllm.getsockname()[1]}"
        config = load_config(None, {"engine": "vllm", "urls": [url]})
        listener, stop = listen(config, 0), asyncio.Event()
        running = asyncio.create_task(Coordinator(config, None, []).run([listener], stop))
        stage.push_async_callback(lambda: running)
        stage.callback(stop.set)
        session = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}")
        stage.session = await stage.enter_async_context(session)
        while (await stage.get("/cluster_info"))["problem"]:
            await asyncio.sleep(0.005)
        yield stage


async def test_any_connectors_parameters_go_from_prefill_to_decode(stage):
    stage.answers = [["ab", "cd"]]

    answer = await stage.complete(min_tokens=2, stop="x")

    prefill, decode = stage.legs
    assert answer.tokens == list(b"abcd")
    assert (prefill["max_tokens"], prefill.keys() & {"min_tokens", "stop"}) == (1, set())
    assert (decode["max_tokens"], decode["stop"]) == (4, "x")
    assert decode["kv_transfer_params"] == {"theirs": 1}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_retry_gives_the_client_each_token_once(stage, stream):
    stage.answers = [["a", "b", None], ["abc", "d"]]

    answer = await stage.complete(stream=stream)

    assert answer.tokens == list(b"abcd")
    assert "".join(event["choices"][0]["text"] for event in answer.parts) == "abcd"


@pytest.mark.parametrize("retry", [["a", "x", "cd"], ["a"]])
async def test_a_retry_that_says_something_else_ends_the_stream(stage, retry):
    stage.answers = [["a", "b", None], retry]

    *tokens, last = (await stage.complete(stream=True)).parts

    assert [event["choices"][0]["text"] for event in tokens] == ["a", "b"]
    assert "differs" in last["error"]["message"]
