"""A stream of OpenAI's chunks, from a server that cannot go on from a given token."""

import re

from kvrelay.coordinator.dialects.openai.replies import read_object, usage_of
from kvrelay.coordinator.dialects.openai.resume import Json, SentChoices, differs
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.core.errors import KVRelayError
from kvrelay.http import sse
from kvrelay.http.client import Disconnected

# vLLM sends this even if it could not load the prompt.
_ROLE = re.compile(rb'data: [^[]*\[\{"index":\d+,"delta":\{"role":"\w+","content":""\}')


class ChunkStream(ResumableStream):
    """A retry starts from the top, and what the client has is cut off it."""

    _sent: SentChoices
    _created: object  # as the client first saw it

    def __init__(self, request: ClientRequest, answer: Answer, least_choices: int = 1) -> None:
        super().__init__(request, answer)
        self._least_choices = least_choices

    def _begin(self, gen: Member) -> None:
        self._unfinished = self._least_choices
        self._resuming = self.has_output
        if self._resuming:
            self._sent.rewind()
        else:
            self._sent, self._created = SentChoices(), None

    def _examine(self, event: bytes) -> list[bytes]:
        if not (chunk := read_object(sse.data_of(event))):
            if self._is_last(event):
                self._check_end()
            return [event]
        if "error" in chunk:
            if self._resuming or not _blames_request(chunk["error"]):
                raise ErrorReply(f"{self._gen} ended its stream with an error", self._head)
            self._unfinished = 0
        choices = chunk.get("choices") or []
        if counts := chunk.get("usage"):
            self.report.usage = usage_of(counts)
            if not choices:
                self._check_end()
        for choice in choices:
            if reason := choice.get("finish_reason"):
                if reason == "abort":
                    raise self._abort()
                self._unfinished -= 1
        self.report.reply_id = self.report.reply_id or chunk.get("id")
        return self._news_in(event, chunk)

    def _news_in(self, event: bytes, chunk: Json) -> list[bytes]:
        choices = chunk.get("choices") or []
        news = list(filter(self._sent.add, choices))
        if choices and not news:
            return []
        self._created = self._created or chunk.get("created")
        if not self._resuming:
            return [event]
        first = {"id": self.report.reply_id, "created": self._created}
        kept = {name: value for name, value in first.items() if name in chunk}
        return [sse.event(chunk | kept | {"choices": news})]

    def _check_end(self) -> None:
        """vLLM sends nothing for a choice that it aborts before its first token."""
        if self._unfinished > 0:
            raise self._abort()
        if self._sent.is_repeating:
            raise differs()

    def _abort(self) -> KVRelayError:
        aborted = Aborted(self._gen, self._head)
        return Disconnected(str(aborted)) if self._is_repeating else aborted

    @property
    def _is_repeating(self) -> bool:
        return self._sent.is_repeating

    def _is_preamble(self, event: bytes) -> bool:
        return bool(_ROLE.match(event))


def _blames_request(error: object) -> bool:
    return isinstance(error, dict) and error.get("code") in range(400, 500)
