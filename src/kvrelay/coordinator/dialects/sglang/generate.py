"""The replies of /generate, SGLang's own route."""

from typing import Any

from kvrelay.coordinator.dialects.openai.replies import read_object
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply, WorkerReply
from kvrelay.coordinator.proxy.stream import ResumableStream
from kvrelay.core.relayed import LegReport
from kvrelay.core.usage import Usage
from kvrelay.http import sse


class GenerateStream(ResumableStream):
    @property
    def can_resume(self) -> bool:
        return not self.has_output

    def _examine(self, event: bytes) -> list[bytes]:
        if body := read_object(sse.data_of(event)):
            self.report = read_generated(body, self._gen, self._head)
        return [event]

    def _is_preamble(self, event: bytes) -> bool:
        return False


def read_generated(body: dict[str, Any], gen: str, reply: WorkerReply) -> LegReport:
    """Of /generate. It raises for an answer that has failed, unless the request is to blame."""
    meta = body.get("meta_info", {})
    ending = meta.get("finish_reason") or {}
    if ending.get("type") == "abort" and not ending.get("status_code"):
        raise Aborted(gen, reply)
    if (ending.get("status_code") or 0) >= 500:
        raise ErrorReply(f"{gen} ended its answer with an error", reply)
    counts = (meta.get(f"{kind}_tokens", 0) for kind in ("prompt", "completion", "cached"))
    return LegReport(Usage.of(*counts), reply_id=meta.get("id"))
