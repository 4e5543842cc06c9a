"""Decodes long lists of token ids in slices, between which the event loop can have the GIL."""

import asyncio
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]

_ON_THREAD_BYTES = 256 << 10
_SLICE = re.compile(rb"(.{1,65536}[^,]*),?", re.DOTALL)  # it ends between two ids
_LIST_OF_LISTS = re.compile(rb"\[\s*\[")
_decode_slice = msgspec.json.Decoder(list[TokenId]).decode


def decode_ids(field: Raw) -> list[int] | None:
    """None if the field, which is valid JSON, is anything but a list of token ids."""
    text, ids = bytes(field), []
    if not text.startswith(b"["):
        return None
    try:
        for part in _SLICE.finditer(text, 1, len(text) - 1):
            ids += _decode_slice(b"[%b]" % part[1])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return ids


async def read_ids(field: Raw) -> list[int] | None:
    """The same, but a long list is decoded on another thread."""
    if len(field) < _ON_THREAD_BYTES:
        return decode_ids(field)
    return await asyncio.to_thread(decode_ids, field)


def decode_prompts(field: Raw) -> list[Any] | None:
    """The same, but a list of such lists is accepted too."""
    if not _LIST_OF_LISTS.match(field):
        return decode_ids(field)
    prompts = [decode_ids(prompt) for prompt in msgspec.json.decode(field, type=list[Raw])]
    return None if None in prompts else prompts
