"""An SGLang server that answers as `ScriptedWorker` does, so that one test can run on either."""

import asyncio
from collections import defaultdict

from kvrelay.core.rooms import RoomParams
from kvrelay.core.ticket import Ticket
from kvrelay.http.server import json_response
from tests.coordinator.counting_vllm import CountingVllm

TRANSFERRED = defaultdict(asyncio.Event)  # by room


class CountingSglang(CountingVllm):
    def __init__(self, role, **status):
        super().__init__(role, **status)
        self._offered = set()

    def transfer_of(self, body):
        params = RoomParams.read(body["bootstrap_host"], body["bootstrap_room"], "")
        assert 0 < body["bootstrap_room"] < 2**63
        assert bool(params.ticket) == (self.role == "gen")
        return params.transfer_id

    async def _ticket(self, http):
        while (transfer_id := http.match_info["id"]) not in self._offered:
            await asyncio.sleep(0.001)
        return json_response(Ticket(transfer_id, "epoch", "127.0.0.1", 1, 1000))

    async def _answer(self, http, body):
        """Ctx replies when the transfer has ended, which is before gen's first step has."""
        transferred = TRANSFERRED[body["bootstrap_room"]]
        if self.role == "gen":
            transferred.set()
            await asyncio.sleep(0.02)
            return await super()._answer(http, body)
        reply = await super()._answer(http, body | {"max_tokens": 1})
        self._offered.add(body["rid"])
        await transferred.wait()
        return reply
