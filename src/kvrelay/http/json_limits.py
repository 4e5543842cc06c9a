"""Bounds what a JSON text costs before it is decoded, and says why one cannot be.

A decoder holds the GIL throughout, and three bytes of JSON can become a list of 56.
"""

import re
from array import array
from itertools import accumulate

from kvrelay.core.errors import BadRequest

MAX_DEPTH = 64
MAX_VALUES = 200_000  # keys too, but not token ids
MAX_CONTAINERS = 50_000  # of those, arrays and objects: the garbage collector walks them
MAX_TOKEN_IDS = 1 << 20

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_SLICE = 1 << 20
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def is_surely_small(text: bytes) -> bool:
    """A test that is much quicker than counting, and that most requests pass."""
    return len(text) <= MAX_VALUES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH


def count_values(text: bytes, most: int) -> int:
    """Its values and keys, of which `most` are allowed. An empty array or object counts as two."""
    punctuation = _without_escapes(text, b'\\"').translate(None, _NOT_PUNCTUATION)
    strings = punctuation.count(b'"') // 2
    check_values(strings)
    structure = b"".join(punctuation.split(b'"')[::2])
    containers = structure.count(b"[") + structure.count(b"{")
    if containers > MAX_CONTAINERS:
        raise BadRequest(
            f"the request's JSON has too many values: the limit is {MAX_CONTAINERS} arrays "
            "and objects"
        )
    values = 1 + containers + structure.count(b",") + structure.count(b":")
    check_values(values, most)
    steps = array("b", structure.translate(_STEPS, b",:")[: 2 * containers])
    if max(accumulate(steps), default=0) > MAX_DEPTH:
        raise BadRequest(
            f"the request's JSON is nested deeper than the limit of {MAX_DEPTH} levels"
        )
    return values


def check_values(count: int, most: int = MAX_VALUES) -> None:
    if count > most:
        raise BadRequest(
            f"the request's JSON has too many values: the limit is {MAX_VALUES} values and keys, "
            f"besides {MAX_TOKEN_IDS} token ids"
        )


def why_invalid(text: bytes, error: Exception) -> str:
    """msgspec's own words for half a surrogate pair may be "Input data was truncated"."""
    text = _without_escapes(text)
    for start in range(0, len(text), _SLICE):
        found = _LONE_SURROGATE.search(text, start, start + _SLICE + 12)
        if found and found.start() < start + _SLICE:
            return (
                f"{found[0].decode()} (byte {found.start()}) is a lone surrogate, "
                "as is left by cutting a UTF-16 string in the middle of a character"
            )
    return str(error)


def _without_escapes(text: bytes, *others: bytes) -> bytes:
    """With escaped backslashes blanked, each backslash that is left begins an escape."""
    for escape in (b"\\\\", *others):
        text = text.replace(escape, b"__")
    return text
