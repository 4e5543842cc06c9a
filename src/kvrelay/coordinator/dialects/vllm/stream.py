"""vLLM's streams of named events."""

from kvrelay.coordinator.dialects.openai.replies import read_object, usage_of
from kvrelay.coordinator.dialects.vllm import confirmation
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply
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


class NamedEventStream(ResumableStream):
    @property
    def can_resume(self) -> bool:
        """The events carry random ids, so a retry could not repeat them."""
        return not self.has_output

    def ending_for(self, error: KVRelayError) -> bytes:
        self._aborted_end = b""  # which would pass for the end of a whole answer
        return super().ending_for(error)

    def _begin(self, gen: Member) -> None:
        self._expects_confirmation = confirmation.is_needed(self._request, gen)

    def _examine(self, event: bytes) -> list[bytes]:
        if event.startswith(b"event: error\n"):
            raise ErrorReply(f"{self._gen} ended its stream with an error", self._head)
        if event.startswith((_MESSAGE_ENDED, *_RESPONSE_ENDED)):
            return [self._check_end(event)]
        if event.startswith(_CREATED):
            data = read_object(sse.data_of(event))
            self.report.reply_id = (data.get("message") or data.get("response") or {}).get("id")
        return [event]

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
