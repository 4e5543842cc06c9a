"""Resumes a stream of OpenAI's chunks. A retry starts from the top, so it must repeat itself.

A choice's strings and lists grow by concatenation, whatever their names and however the server
cuts them into chunks. So each is recorded by its path, and a retry's copy is compared and cut off.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kvrelay.core.errors import TransferError

Json = dict[str, Any]
Path = tuple[object, ...]


class SentChoices:
    """What the client has been sent."""

    def __init__(self) -> None:
        self._sent: defaultdict[object, defaultdict[Path, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._owed: dict[object, dict[Path, int]] = {}  # by choice: how much is yet to be repeated

    def __bool__(self) -> bool:
        return bool(self._sent)

    def rewind(self) -> None:
        """A retry begins."""
        self._owed = {
            index: {path: len(items) for path, items in fields.items()}
            for index, fields in self._sent.items()
        }

    def add(self, choice: Json) -> bool:
        """Cut what the client has off `choice`, and record the rest. False if nothing is left."""
        sent, owed = self._sent[choice.get("index")], self._owed.get(choice.get("index"))
        if owed and not _cut_repeat(choice, sent, owed):
            return False
        for path, parent, name in _growing_fields(choice):
            sent[path] += _comparable(path, parent[name])
        return True

    @property
    def is_repeating(self) -> bool:
        return any(self._owed.values())


def _cut_repeat(choice: Json, sent: dict[Path, list[Any]], owed: dict[Path, int]) -> bool:
    has_news = False
    for path, parent, name in list(_growing_fields(choice)):
        if left := owed.pop(path, 0):
            repeat, parent[name] = parent[name][:left], parent[name][left:]
            start = len(sent[path]) - left
            if _comparable(path, repeat) != sent[path][start : start + len(repeat)]:
                raise differs()
            if len(repeat) < left:
                owed[path] = left - len(repeat)
        if parent[name]:
            has_news = True
        elif name != "text":
            parent[name] = None
    if has_news and owed:
        raise differs()
    return has_news


def _growing_fields(node: Json, path: Path = ()) -> Iterator[tuple[Path, Json, str]]:
    for name, value in node.items():
        if type(value) is dict:
            yield from _growing_fields(value, (*path, name))
        elif value and type(value) in (str, list):
            yield (*path, name), node, name


def _comparable(path: Path, items: str | list[Any]) -> list[Any]:
    """Log probabilities are only counted, as their last digits depend on the batch."""
    return [None] * len(items) if path[0] == "logprobs" else list(items)


def differs() -> TransferError:
    return TransferError("the decoder was lost mid-stream, and the retry's text differs")
