"""Continues a stream from the tokens that its client has, which the server's middleware tells.

The next server replays them, and so writes the client's events once more. Those are checked and
dropped. The ids that it draws anew are replaced with the ones that the client knows.
"""

import re
from zlib import crc32

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.dialects.openai.resume import differs
from kvrelay.coordinator.dialects.vllm.requests import MESSAGES, RESPONSES, has_siblings
from kvrelay.coordinator.proxy.request import CHAT, COMPLETIONS, TRUE, ClientRequest
from kvrelay.core.relayed import BOOKMARKS_HEADER, Bookmark

_DRAWN = re.compile(rb'(id":|"signature":|"created":|"created_at":)("[^"\\]*"|\d+)')


def asking(request: ClientRequest) -> ClientRequest:
    """Its legs ask for bookmarks, if its stream can be resumed by them."""
    if request.fields.get("stream") != TRUE or not _is_one_answer(request):
        return request
    return replace(request, headers=b"%b%b: 1\r\n" % (request.headers, BOOKMARKS_HEADER))


def _is_one_answer(request: ClientRequest) -> bool:
    """Whether the engine runs it as one request, whose tokens are all that its events need."""
    if request.path != RESPONSES:
        has_more = has_siblings(request) or request.get("use_beam_search")
        return request.path in (CHAT, COMPLETIONS, MESSAGES) and not has_more
    tools = request.get("tools", list[dict[str, object]]) or []
    runs_tools = any(tool.get("type") != "function" for tool in tools)
    # Its last event repeats all the log probabilities.
    has_logprobs = "message.output_text.logprobs" in (request.get("include", list) or ())
    return not (runs_tools or has_logprobs or request.get("background"))


class _Events:
    """Enough of a run of events to tell whether another is the same."""

    def __init__(self) -> None:
        self.count = self.checksum = 0
        self.ids: list[bytes] = []

    def add(self, event: bytes) -> None:
        """Log probabilities are left out, as their last digits depend on the batch."""
        self.count += 1
        self.checksum = crc32(event.partition(b'"logprobs":{')[0], self.checksum)


class Bookmarks:
    """Of one attempt, which goes on from those of the attempt `before` it."""

    def __init__(self, before: "Bookmarks | None" = None) -> None:
        self._marks: bytearray = before._marks if before else bytearray()
        self._sent: _Events = before._sent if before else _Events()
        self._new_marks = b""  # they count once the client has been sent an event of this attempt
        self._replayed = _Events() if before else None
        self._known_as: dict[bytes, bytes] = {}

    def __bool__(self) -> bool:
        return bool(self._marks or self._new_marks)

    @property
    def is_replaying(self) -> bool:
        return self._replayed is not None

    @property
    def tokens(self) -> list[int]:
        marks = msgspec.json.decode(self._encoded, type=list[Bookmark])
        return [token for mark in marks for token in mark.tokens]

    def resumed(self, request: ClientRequest, reply_id: str | None) -> ClientRequest:
        if request.path == RESPONSES:  # which is stored under its id
            same_id = {"request_id": Raw(msgspec.json.encode(reply_id))}
            request = replace(request, fields=request.fields | same_id)
        return replace(request, bookmarks=Raw(self._encoded))

    def taken_from(self, event: bytes) -> bytes:
        """The event without its note."""
        if not event.startswith(b":["):
            return event
        note, _, event = event.partition(b"\n")
        self._new_marks += note[1:]
        return event

    def passed_on(self, event: bytes, may_have_new_ids: bool) -> list[bytes]:
        """The event as the client is to get it, unless it has it."""
        if self._replayed:
            self._replay(self._replayed, event, may_have_new_ids)
            return []
        if self._known_as:
            event = self._renamed(event)
        if may_have_new_ids or not self._sent.count:
            self._sent.ids += _ids_in(event)
        self._marks += self._new_marks
        self._new_marks = b""
        self._sent.add(event)
        return [event]

    def _replay(self, replayed: _Events, event: bytes, may_have_new_ids: bool) -> None:
        if may_have_new_ids or not replayed.count:
            drawn, known = _ids_in(event), self._sent.ids[len(replayed.ids) :]
            self._known_as.update(zip(drawn, known, strict=False))
            replayed.ids += drawn
        replayed.add(self._renamed(event))
        if replayed.count == self._sent.count:
            if replayed.checksum != self._sent.checksum:
                raise differs()
            self._replayed = None

    def _renamed(self, event: bytes) -> bytes:
        return _DRAWN.sub(lambda found: found[1] + self._known_as.get(found[2], found[2]), event)

    @property
    def _encoded(self) -> bytes:
        return b"[%b]" % bytes(self._marks[:-1])


def _ids_in(event: bytes) -> list[bytes]:
    return [value for _, value in _DRAWN.findall(event)]
