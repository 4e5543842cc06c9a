"""On /v1/responses vLLM calls an aborted answer completed, so the connector confirms the others."""

import msgspec

from kvrelay.coordinator.dialects.vllm.requests import RESPONSES
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.reply import Aborted, WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.transfer_params import TransferParams

_CONFIRMED = b'"kv_transfer_params":' + msgspec.json.encode(TransferParams(finish_confirmed=True))


class Unconfirmed(Aborted):
    """An answer that was aborted if its server has paused or is stopping, and is whole if not."""


def is_needed(request: ClientRequest, gen: Member) -> bool:
    """A stop string is found outside the engine, to which it is an abort too."""
    return request.path == RESPONSES and bool(gen.admin_url) and not request.get("stop")


def checked(response: bytes, gen: str, reply: WorkerReply) -> bytes:
    """Without its confirmation, and so as one server would give it."""
    before, found, after = response.rpartition(_CONFIRMED)
    if not found:
        raise Unconfirmed(gen, reply)
    return b'%b"kv_transfer_params":null%b' % (before, after)
