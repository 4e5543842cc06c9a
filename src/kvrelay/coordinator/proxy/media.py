"""Finds a request's images, audio and video, in the words of any route."""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import msgspec
from msgspec import Raw

_FIELDS = {"messages", "input", "system", "content_parts", "features"}
_KEYS = r"(image|audio|video)_(url|embeds)|input_audio|source|url|mm_hashes"
_MAY_HAVE_MEDIA = re.compile(rb'"(%b)"\s*:' % _KEYS.encode())
_MEDIA_KEY = re.compile(_KEYS)
_PARTS = "content", "output"  # anything else, such as a tool's arguments, is only text


class Media(IntEnum):
    NONE = 0
    INLINE = 1
    REMOTE = 2  # a server fetches it, and another fetch may fail or give something else


def media_in(fields: Mapping[str, Raw]) -> Media:
    found = Media.NONE
    for name in _FIELDS.intersection(fields):
        if _MAY_HAVE_MEDIA.search(fields[name]):
            try:
                found = max([found, *_walk(msgspec.json.decode(fields[name]))])
            except (msgspec.DecodeError, UnicodeDecodeError):
                return Media.REMOTE  # so that one server judges it
    return found


def _walk(node: Any) -> Iterator[Media]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in _PARTS:
                yield from _walk(value)
            elif value and _MEDIA_KEY.fullmatch(key):
                url = value.get("url") if isinstance(value, dict) else value
                is_remote = isinstance(url, str) and url.lstrip()[:4].lower() == "http"
                yield Media.REMOTE if is_remote else Media.INLINE
