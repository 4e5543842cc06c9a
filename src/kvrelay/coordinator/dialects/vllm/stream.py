"""vLLM's two kinds of stream: OpenAI's chunks, and named events."""

import re
from abc import abstractmethod

from kvrelay.coordinator.dialects.openai.replies import read_object, usage_of
from kvrelay.coordinator.dialects.openai.resume import Json, differs
from kvrelay.coordinator.dialects.openai.stream import ChunkStream
from kvrelay.coordinator.dialects.vllm import confirmation
from kvrelay.coordinator.dialects.vllm.bookmarks import Bookmarks
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import ResumableStream
from kvrelay.core.errors import KVRelayError
from kvrelay.http import sse
from kvrelay.http.errors import named_error_event

# vLLM sends these even if it could not load the prompt.
_CREATED = b"event: message_start\n", b"event: response.created\n"
_IN_PROGRESS = b"event: response.in_progress\n"
_MESSAGE_ENDED = b"event: message_delta\n"
_RESPONSE_ENDED = b"event: response.completed\n", b"event: response.incomplete\n"
_ENDINGS = sse.DONE, b"event: message_stop\n", b"event: response.failed\n", *_RESPONSE_ENDED
# vLLM closes the open block before it tells of an abort, but a resumed answer goes on in it.
_CLOSING = re.compile(rb"event: (content_block_(stop|delta)|response\.[\w.]+\.done)\n")


class _BookmarkedStream(ResumableStream):
    _bookmarks = Bookmarks()

    @property
    def output_tokens(self) -> list[int] | None:
        return self._bookmarks.tokens if self._has_bookmarks else None

    @property
    def _has_bookmarks(self) -> bool:
        return bool(self._bookmarks)

    def resumed(self, request: ClientRequest) -> ClientRequest:
        if self.has_output and self._has_bookmarks:
            return self._bookmarks.resumed(request, self.report.reply_id)
        return request

    def _begin(self, gen: Member) -> None:
        goes_on = self.has_output and self._has_bookmarks
        self._bookmarks = Bookmarks(self._bookmarks if goes_on else None)
        super()._begin(gen)

    def _without_note(self, event: bytes) -> bytes:
        return self._bookmarks.taken_from(event)

    def _examine(self, event: bytes) -> list[bytes]:
        if event.startswith(b":"):  # a sign of life, which no replay repeats
            return [] if self._bookmarks.is_replaying else [event]
        news = self._examine_data(event)
        if self._bookmarks.is_replaying and self._is_last(event):
            raise differs()
        return news

    @abstractmethod
    def _examine_data(self, event: bytes) -> list[bytes]: ...


class VllmChunkStream(_BookmarkedStream, ChunkStream):
    """One that has begun without bookmarks stays so, and is resumed by its text."""

    @property
    def _has_bookmarks(self) -> bool:
        return bool(self._bookmarks) and not self._sent

    @property
    def _is_repeating(self) -> bool:
        return self._bookmarks.is_replaying or super()._is_repeating

    _examine_data = ChunkStream._examine

    def _news_in(self, event: bytes, chunk: Json) -> list[bytes]:
        if not self._has_bookmarks:
            return super()._news_in(event, chunk)
        return self._bookmarks.passed_on(event, may_have_new_ids=b'"tool_calls":' in event)


class NamedEventStream(_BookmarkedStream):
    @property
    def can_resume(self) -> bool:
        return not self.has_output or self._has_bookmarks

    def ending_for(self, error: KVRelayError) -> bytes:
        self._aborted_end = b""  # which would pass for the end of a whole answer
        return super().ending_for(error)

    def _begin(self, gen: Member) -> None:
        super()._begin(gen)
        self._withheld = ()
        self._expects_confirmation = confirmation.is_needed(self._request, gen)

    def _examine_data(self, event: bytes) -> list[bytes]:
        if event.startswith(b"event: error\n"):
            raise ErrorReply(f"{self._gen} ended its stream with an error", self._head)
        if event.startswith((_MESSAGE_ENDED, *_RESPONSE_ENDED)):
            event = self._check_end(event)
        elif event.startswith(_CREATED) and not self.has_output:
            data = read_object(sse.data_of(event))
            self.report.reply_id = (data.get("message") or data.get("response") or {}).get("id")
        is_text = b"delta\ndata: " in event and b'"signature_delta"' not in event
        if is_text and not self._withheld:
            return self._bookmarks.passed_on(event, may_have_new_ids=False)
        if not is_text and _CLOSING.match(event):
            self._withheld = *self._withheld, event
            return []
        released, self._withheld = self._withheld, ()
        news = [each for closing in released for each in self._bookmarks.passed_on(closing, True)]
        return news + self._bookmarks.passed_on(event, may_have_new_ids=not is_text)

    def _check_end(self, event: bytes) -> bytes:
        """vLLM gives a usual ending to a request that it aborts before its first token."""
        data = read_object(sse.data_of(event))
        ended = data.get("response") or data.get("delta") or {}
        usage = self.report.usage = usage_of(ended.get("usage") or data.get("usage"))
        says_so = ended.get("status") == "cancelled" or ended.get("stop_reason", "") is None
        if says_so or (usage and not usage.completion_tokens):
            raise Aborted(self._gen, self._head)
        if self._expects_confirmation:
            return confirmation.checked(event, self._gen, self._head)
        return event

    def _is_preamble(self, event: bytes) -> bool:
        return event.startswith((*_CREATED, _IN_PROGRESS))

    def _is_last(self, event: bytes) -> bool:
        return event.startswith(_ENDINGS)

    def _error_event(self, error: KVRelayError) -> bytes:
        return named_error_event(error, self._answer.events_sent)
