"""On /v1/responses vLLM calls an aborted answer completed, so the connector confirms the others."""

import re

from kvrelay.coordinator.dialects.vllm.requests import RESPONSES
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.reply import Aborted, WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest

# vLLM 0.36 may add numbers of its own.
_CONFIRMED = re.compile(rb'"kv_transfer_params":\{"finish_confirmed":true[^{}]*\}')


class Unconfirmed(Aborted):
    """An answer that was aborted if its server has paused or is stopping, and is whole if not."""


def is_needed(request: ClientRequest, gen: Member) -> bool:
    """A stop string is found outside the engine, to which it is an abort too."""
    return request.path == RESPONSES and bool(gen.admin_url) and not request.get("stop")


def checked(response: bytes, gen: str, reply: WorkerReply) -> bytes:
    """Without its confirmation, and so as one server would give it."""
    if not (found := _CONFIRMED.findall(response)):
        raise Unconfirmed(gen, reply)
    before, _, after = response.rpartition(found[-1])
    return b'%b"kv_transfer_params":null%b' % (before, after)
