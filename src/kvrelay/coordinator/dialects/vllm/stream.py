"""vLLM's two kinds of stream: OpenAI's chunks, and named events."""

import re

from kvrelay.coordinator.dialects.vllm.replies import read_object, usage_of
from kvrelay.coordinator.dialects.vllm.resume import SentChoices
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply
from kvrelay.coordinator.proxy.stream import ResumableStream
from kvrelay.core.errors import KVRelayError
from kvrelay.http import sse
from kvrelay.http.client import Disconnected
from kvrelay.http.errors import named_error_event

# vLLM sends these even if it could not load the prompt.
_ROLE = re.compile(rb'data: [^[]*\[\{"index":\d+,"delta":\{"role":"\w+","content":""\}')
_CREATED = b"event: message_start\n", b"event: response.created\n"
_IN_PROGRESS = b"event: response.in_progress\n"
_ENDINGS = (
    sse.DONE,
    b"event: message_stop\n",
    b"event: response.completed\n",
    b"event: response.incomplete\n",
    b"event: response.failed\n",
)


class ChunkStream(ResumableStream):
    """A retry starts from the top, and what the client has is cut off it."""

    _sent: SentChoices
    _created: object  # as the client first saw it

    def _begin(self) -> None:
        self._resuming = self.has_output
        if self._resuming:
            self._sent.rewind()
        else:
            self._sent, self._created = SentChoices(), None

    def _examine(self, event: bytes) -> list[bytes]:
        if not (chunk := read_object(sse.data_of(event))):
            if self._is_last(event):
                self._sent.check_repeated()
            return [event]
        if "error" in chunk and (self._resuming or not _blames_request(chunk["error"])):
            raise ErrorReply(f"{self._gen} ended its stream with an error", self._head)
        if counts := chunk.get("usage"):
            self.report.usage = usage_of(counts)
        choices = chunk.get("choices") or []
        if any(choice.get("finish_reason") == "abort" for choice in choices):
            if self._sent.is_repeating:
                raise Disconnected("the decoder gave the request up")
            raise Aborted(f"{self._gen} gave the request up", self._head)
        news = list(filter(self._sent.add, choices))
        if choices and not news:
            return []
        self.report.reply_id = self.report.reply_id or chunk.get("id")
        self._created = self._created or chunk.get("created")
        if not self._resuming:
            return [event]
        first = {"created": self._created} if "created" in chunk else {}
        return [sse.event(chunk | first | {"choices": news})]

    def _is_preamble(self, event: bytes) -> bool:
        return bool(_ROLE.match(event))


class NamedEventStream(ResumableStream):
    @property
    def can_resume(self) -> bool:
        """The events carry random ids, so a retry could not repeat them."""
        return not self.has_output

    def _examine(self, event: bytes) -> list[bytes]:
        if event.startswith(b"event: error\n"):
            raise ErrorReply(f"{self._gen} ended its stream with an error", self._head)
        if event.startswith((b"event: message_delta\n", *_ENDINGS)):
            data = read_object(sse.data_of(event))
            usage = usage_of(data.get("response", data).get("usage"))
            self.report.usage = usage or self.report.usage
        elif event.startswith(_CREATED):
            data = read_object(sse.data_of(event))
            self.report.reply_id = (data.get("message") or data.get("response") or {}).get("id")
        return [event]

    def _is_preamble(self, event: bytes) -> bool:
        return event.startswith((*_CREATED, _IN_PROGRESS))

    def _is_last(self, event: bytes) -> bool:
        return event.startswith(_ENDINGS)

    def _error_event(self, error: KVRelayError) -> bytes:
        return named_error_event(error, self._answer.events_sent)


def _blames_request(error: object) -> bool:
    return isinstance(error, dict) and error.get("code") in range(400, 500)
