"""For a server that takes each of a split request's choices for the only one."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.dialects.openai import choices
from kvrelay.coordinator.dialects.openai.replies import read_object
from kvrelay.coordinator.dialects.openai.stream import ChunkStream
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.errors import BadRequest, TooLarge
from kvrelay.core.relayed import MAX_CHOICES
from kvrelay.core.usage import Usage
from kvrelay.http import sse

Json = dict[str, Any]


def split_all(
    request: ClientRequest, for_each_prompt: Iterable[str], max_bytes: int
) -> tuple[list[ClientRequest], int]:
    """None is left whole. The fields `for_each_prompt` may be lists, with an item for each."""
    prompts, n = choices.split(request)
    if len(prompts) < len(request.batch) or (request.get("n", int) or 0) > n:
        raise BadRequest(f"a request may have {MAX_CHOICES} choices, with prompts of one kind")
    for name in for_each_prompt:
        if (values := request.get(name, list[Raw])) and len(values) == len(prompts):
            pairs = zip(prompts, values, strict=True)
            prompts = [replace(each, fields=each.fields | {name: own}) for each, own in pairs]
    # Each choice's servers read its body and render its prompt again.
    if n * sum(each.field_bytes for each in prompts) > max_bytes:
        raise TooLarge(f"the choices' bodies are over {max_bytes} bytes together (max_body_bytes)")
    return prompts, n


def own_fields(request: ClientRequest) -> Json:
    """Those by which one choice differs from the others."""
    if request.choices == 1:
        return {}
    own: Json = {"n": 1}
    if rid := request.get("rid", str):
        own["rid"] = f"{rid}_{request.choice}"
    if (seed := request.get("seed", int)) is not None:
        own["seed"] = seed + request.choice % (request.get("n", int) or 1)
    return own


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
