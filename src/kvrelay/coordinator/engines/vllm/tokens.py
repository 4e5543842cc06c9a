"""The tokens by which a request is routed. They come from a server, and never go back to one."""

from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from kvrelay.coordinator.engines.vllm.media import Media
from kvrelay.coordinator.engines.vllm.request import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ClientRequest,
    Endpoint,
)
from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.errors import KVRelayError
from kvrelay.core.hashing import media_token, routing_salt
from kvrelay.http.token_ids import TokenId, decode_ids

_PROBLEM_SECONDS = 60  # for which one request's trouble shows in /cluster_info
_REMEDY = "start vLLM with --enable-scale-out"
_TOKENIZE_FIELDS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
}


class _Placeholder(Struct):
    offset: int


class _Media(Struct):
    """Both are by kind, such as "image"."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _Rendered(Struct):
    token_ids: list[TokenId]
    features: _Media | None = None


class _Tokenized(Struct):
    tokens: list[TokenId]


class Found(NamedTuple):
    tokens: list[int]  # none if they cannot be had; of a batch, its first prompt's
    salt: str | None
    in_doubt: bool  # they are to be checked against those that ctx prefills


class RoutingTokens:
    """A route's `/render` gives the very prompt. Where that is off, `/tokenize` comes close."""

    def __init__(self, fleet: Fleet, patience: float) -> None:
        self._fleet = fleet
        self._patience = patience
        self._turn = 0
        self._cannot_render = WeakKeyDictionary[Member, str | None]()  # and in which epoch
        self._problem = ""
        self._problem_until = 0.0

    @property
    def problem(self) -> str | None:
        return self._problem if monotonic() < self._problem_until else None

    async def find(self, model: str | None, endpoint: Endpoint, request: ClientRequest) -> Found:
        pairing = self._fleet.pairing(model)
        servers = pairing.paired["ctx"] or pairing.gens
        if not servers or endpoint.one_token is None or request.media is Media.REMOTE:
            return Found([], None, False)
        self._turn += 1
        server = servers[self._turn % len(servers)]
        adapter = model if server.models.get(model or "") else None
        tokens, in_doubt = await self._ask_for_tokens(server, endpoint, request)
        salt = routing_salt(request.get("cache_salt", str), adapter)
        return Found(tokens, salt, in_doubt and bool(tokens))

    def check(self, routed_by: Sequence[int], prefilled: list[int] | None) -> None:
        if routed_by != prefilled:
            self._report(f"/tokenize gave other tokens than a ctx prefilled: {_REMEDY}")

    async def _ask_for_tokens(
        self, server: Member, endpoint: Endpoint, request: ClientRequest
    ) -> tuple[list[int], bool]:
        if endpoint is GENERATE:
            return decode_ids(request.fields.get("token_ids", msgspec.Raw())) or [], False
        first = {"prompt": batch[0]} if (batch := request.batch) else {}
        prompt = (request.fields | first).get("prompt") if endpoint is COMPLETIONS else None
        try:
            if prompt and (tokens := decode_ids(prompt)):
                return tokens, False
            if self._cannot_render.get(server, "") != server.epoch:
                body = request.body(mm_payload="none", **first)
                status, reply = await self._ask(server, f"{endpoint.path}/render", body, request)
                if status == 200:
                    return _with_media(reply), False
                if status not in (403, 404) or b"does not exist" in reply:  # the request is bad
                    return [], False
                self._cannot_render[server] = server.epoch
            return await self._tokenize(server, endpoint, request, first), True
        except (KVRelayError, ValueError, LookupError, RecursionError) as error:
            self._report(f"{server.client.name} did not give a prompt's tokens: {error}")
            return [], False

    async def _tokenize(
        self,
        server: Member,
        endpoint: Endpoint,
        request: ClientRequest,
        changes: dict[str, msgspec.Raw],
    ) -> list[int]:
        if endpoint not in (CHAT, COMPLETIONS):
            self._report(f"requests to {endpoint.path} are routed by load: {_REMEDY}")
            return []
        if request.media:
            self._report(f"requests with images or other media are routed by load: {_REMEDY}")
            return []
        fields = {name: request.fields[name] for name in _TOKENIZE_FIELDS & request.fields.keys()}
        body = msgspec.json.encode(fields | changes)
        status, reply = await self._ask(server, "/tokenize", body, request)
        return msgspec.json.decode(reply, type=_Tokenized).tokens if status == 200 else []

    async def _ask(
        self, server: Member, path: str, body: bytes, request: ClientRequest
    ) -> tuple[int, bytes]:
        status, reply = await server.client.fetch("POST", path, self._patience, body, request.id)
        if status >= 500:
            raise KVRelayError(f"it answers POST {path} with {status}")
        return status, reply

    def _report(self, problem: str) -> None:
        self._problem, self._problem_until = problem, monotonic() + _PROBLEM_SECONDS


def _with_media(reply: bytes) -> list[int]:
    rendered: _Rendered | list[_Rendered] = msgspec.json.decode(
        reply, type=_Rendered | list[_Rendered]
    )
    prompt = rendered[0] if isinstance(rendered, list) else rendered
    if media := prompt.features:
        for kind, hashes in media.mm_hashes.items():
            for identifier, place in zip(hashes, media.mm_placeholders[kind], strict=True):
                prompt.token_ids[place.offset] = media_token(identifier)
    return prompt.token_ids
