"""A vLLM server that answers as `ScriptedWorker` does, so that one test can run on either."""

import asyncio
import json

from aiohttp import web

from kvrelay.core.errors import KVRelayError, TransferError
from kvrelay.http.server import failure_response, json_response
from tests.coordinator.scripted_vllm import DONE, ScriptedVllm

LOADED = {"timings": {"transfer_ms": 2}}


class CountingVllm(ScriptedVllm):
    def __init__(self, role, **status):
        super().__init__(role, **status)
        self.script, self.cancelled, self.transfers, self.request_ids = {}, [], [], []

    async def die(self, *_):
        await cut_off(self.server)

    def transfer_of(self, body):
        params = body.get("kv_transfer_params", {})
        return params.get("transfer_id") or params.get("tickets", [None])[0]

    async def _serve(self, http):
        body = await http.json()
        self.transfers.append(self.transfer_of(body))
        self.request_ids.append(http.headers["X-Request-Id"])
        self.outcome = None
        try:
            return await self._answer(http, body)
        except asyncio.CancelledError:
            self.cancelled.append(body)
            raise
        except TransferError as error:  # only the side port says what it was
            self.outcome = {"error": {"message": str(error), "code": error.code}}
            return json_response({"error": {"message": "Internal server error"}}, 500)
        except KVRelayError as error:
            return failure_response(error)

    async def _ticket(self, http):
        while http.match_info["id"] not in self.transfers:
            await asyncio.sleep(0.001)
        return json_response({"tickets": [http.match_info["id"]]})

    async def _answer(self, http, body):
        prompt, wanted = body["prompt"], body["max_tokens"]
        prompt = prompt.encode() if isinstance(prompt, str) else prompt
        tokens = [prompt[-1] + made + 1 for made in range(wanted)]
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        for made, token in enumerate(tokens):
            if isinstance(step := self.script.get(made), Exception):
                raise step
            if step:
                await step(body)
            self.outcome = LOADED
            if body.get("stream"):
                await stream.prepare(http)
                await stream.write(
                    _event(_reply([token], "length" if token == tokens[-1] else None))
                )
        usage = {"usage": {"prompt_tokens": len(prompt), "completion_tokens": wanted}}
        if body.get("stream"):
            counts = _event({"choices": []} | usage) if body.get("stream_options") else b""
            await stream.write(counts + DONE)
            return stream
        ticket = (
            {"kv_transfer_params": {"tickets": self.transfers[-1:]}} if self.role == "ctx" else {}
        )
        return json_response(_reply(tokens, "length") | usage | ticket)


async def cut_off(server):
    """As when its process is killed."""
    for connection in server._runner.server.connections:
        connection.transport.abort()
    for site in list(server._runner.sites):
        await site.stop()


def _reply(tokens, finish_reason):
    text = "".join(f"{token} " for token in tokens)
    choice = {"index": 0, "text": text, "token_ids": tokens, "finish_reason": finish_reason}
    return {"choices": [choice]}


def _event(chunk):
    return b"data: %b\n\n" % json.dumps(chunk).encode()
