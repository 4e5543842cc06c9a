"""Gives each prompt and choice a hand-off of its own, and makes one reply of theirs."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import replace

from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest, decode_fields
from kvrelay.core.relayed import MAX_CHOICES
from kvrelay.http import sse

_CHOICE_COUNT = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
TEXT, _IDS = re.compile(b'"'), re.compile(rb"\[\s*\d")  # how a prompt begins


def split(request: ClientRequest) -> tuple[list[ClientRequest], int]:
    """One that is malformed stays whole, for a worker to refuse."""
    batch, n = request.batch, request.get("n", _CHOICE_COUNT) or 1
    if not batch:
        return [request], n
    whole = replace(request, batch=())
    is_uniform = any(all(map(kind.match, batch)) for kind in (TEXT, _IDS))
    if n * len(batch) > MAX_CHOICES or not is_uniform:
        return [whole], 1
    return [replace(whole, fields=whole.fields | {"prompt": each}) for each in batch], n


def join(replies: list[WorkerReply], usage: object) -> WorkerReply:
    """Each choice has its index already. Of a stream, only its usage and its end are left."""
    first = replies[0]
    if not first.is_stream:
        parts = [decode_fields(reply.body) for reply in replies]
        choices = [msgspec.json.decode(part["choices"], type=list[Raw])[0] for part in parts]
        whole = parts[0] | {"choices": choices, "usage": usage}
        return replace(first, body=msgspec.json.encode(whole))
    if first.body.startswith(sse.DONE):
        return first
    counts = decode_fields(sse.data_of(first.body.partition(sse.END)[0])) | {"usage": usage}
    return replace(first, body=sse.joined([sse.event(counts), sse.DONE]))
