"""Chats of an exact length, and how each set-up is sent one."""

import random
import string
from typing import Any

import aiohttp
import msgspec

from kvrelay.bench.latency.servers import Setup
from kvrelay.core.errors import KVRelayError
from kvrelay.core.network import bearer
from kvrelay.core.tasks import together
from kvrelay.core.ticket import new_id
from kvrelay.launch.server import ServerProcess, get_json
from kvrelay.loadgen.client import LatencySample, stream

Json = dict[str, Any]

_CHAT = "/v1/chat/completions"
_WORDS = " the| river| runs| past| old| town| and| people| walk| over| its| bridge| at| night"


class Chats:
    """Call `learn_model` first."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._producer: Json = {}  # where a pushing ctx is found, from its first reply

    async def learn_model(self, server: ServerProcess) -> None:
        async def tokens(**fields: Any) -> list[int]:
            return list((await self._post(server, "/tokenize", fields))["tokens"])

        model = get_json(f"{server.url}/v1/models", server.secret)["data"][0]
        self._model, self.max_tokens = model["id"], int(model["max_model_len"])
        # Words cost a tokenizer what real text does. A tokenizer of bytes needs letters.
        for self._pieces in _WORDS.split("|"), list(string.ascii_lowercase):
            once, twice = [await tokens(prompt="".join(self._pieces * n)) for n in (1, 2)]
            if len(twice) - len(once) == len(self._pieces):
                self.answer_token = twice[len(once)]  # read back, a run of it is the same tokens
                self._template = len(await tokens(messages=[_user(self._pieces[0])])) - 1
                return
        raise KVRelayError("this tokenizer has one token neither for each word nor for each letter")

    def text(self, tokens: int) -> str:
        """Unseeded, so that no server has it cached."""
        return "".join(random.choices(self._pieces, k=tokens))

    def question(self, tokens: int, opening: str = "") -> Json:
        """That many tokens follow `opening`, counting the chat template's."""
        return _user(opening + self.text(max(1, tokens - self._template)))

    async def send(
        self, setup: Setup, messages: list[Json], tokens: int, **fields: Any
    ) -> LatencySample:
        body = {"model": self._model, "messages": messages, "temperature": 0, "ignore_eos": True}
        streamed = body | {"max_tokens": tokens, "stream": True} | fields
        if setup.front:
            sample = await self._stream(setup.front, streamed)
        else:
            sample = await self._send_both_legs(setup, body, streamed)
        if sample.error:
            raise KVRelayError(f"a request to {setup.name} failed: {sample.error}")
        return sample

    async def _send_both_legs(self, setup: Setup, body: Json, streamed: Json) -> LatencySample:
        assert setup.ctx
        same_id = {"X-Request-Id": new_id()}  # by which the two servers match their legs
        leg = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        legs: list[Any] = [self._post(setup.ctx, _CHAT, leg, same_id)]
        if not self._producer:
            params = (await legs.pop())["kv_transfer_params"]
            self._producer = params | {"remote_block_ids": None, "remote_num_tokens": None}
        decode = self._stream(setup.gen, streamed | {"kv_transfer_params": self._producer}, same_id)
        sample: LatencySample = (await together([*legs, decode]))[-1]
        return sample

    async def _stream(
        self, server: ServerProcess, body: Json, headers: Json | None = None
    ) -> LatencySample:
        key = server.api_key if server.role == "coordinator" else server.secret
        encoded, headers = msgspec.json.encode(body), bearer(key) | (headers or {})
        return await stream(self._session, server.url + _CHAT, encoded, headers)

    async def _post(
        self, server: ServerProcess, path: str, body: Json, headers: Json | None = None
    ) -> Any:
        headers = bearer(server.secret) | (headers or {})
        async with self._session.post(server.url + path, json=body, headers=headers) as reply:
            if not reply.ok:
                raise KVRelayError(f"{server.name} answers {reply.status}: {await reply.text()}")
            return await reply.json()


def _user(text: str) -> Json:
    return {"role": "user", "content": text}
