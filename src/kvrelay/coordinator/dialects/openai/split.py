"""The replies of a server that takes each of a split request's choices for the only one."""

from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.coordinator.dialects.openai import choices
from kvrelay.coordinator.dialects.openai.replies import read_object
from kvrelay.coordinator.dialects.openai.stream import ChunkStream
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.core.usage import Usage
from kvrelay.http import sse

Json = dict[str, Any]


class ChoiceStream(ChunkStream):
    _role: Json | None = None

    def _examine(self, event: bytes) -> list[bytes]:
        passed = []
        for each in super()._examine(event):
            own = (chunk := read_object(sse.data_of(each))).get("choices")
            if self._is_last(each) or (chunk.get("usage") and not own):
                self._head.body += sse.joined([each])  # for `join`
            elif own and own[0].get("delta", {}).get("role") and not own[0]["delta"].get("content"):
                self._role = chunk
            else:
                passed.append(sse.event(_numbered(chunk, self._request.choice)) if own else each)
        return passed

    def _opening(self) -> list[bytes]:
        """OpenAI's client files a chat's chunks by position, so its choices begin in order."""
        role, indices = self._role, range(self._request.choices)
        return [sse.event(_numbered(role, index)) for index in indices] if role else []


def join(replies: list[WorkerReply], usage: Usage) -> WorkerReply:
    """The usage keeps the server's own fields. Those that `usage` lacks count the output."""
    if replies[0].is_stream:
        parts = [read_object(sse.data_of(each.body.partition(sse.END)[0])) for each in replies]
    else:
        parts = [_numbered(read_object(each.body), index) for index, each in enumerate(replies)]
        replies = [replace(replies[0], body=msgspec.json.encode(part)) for part in parts]
    total = _total([part.get("usage") or {} for part in parts]) | msgspec.to_builtins(usage)
    if not usage.cached_tokens:
        total["prompt_tokens_details"] = None
    return choices.join(replies, total)


def _total(counts: list[Any]) -> Any:
    given = [each for each in counts if each is not None]
    if given and isinstance(given[0], dict):
        return {name: _total([each.get(name) for each in given]) for name in given[0]}
    return sum(given) if given else None


def _numbered(reply: Json, index: int) -> Json:
    return reply | {"choices": [reply["choices"][0] | {"index": index}]}
