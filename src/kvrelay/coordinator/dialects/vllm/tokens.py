"""The tokens by which a request is routed. They come from a server, and never go back to one."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.coordinator.dialects.vllm.requests import GENERATE, ONE_TOKEN
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import RoutedByLoad
from kvrelay.coordinator.proxy.media import Media
from kvrelay.coordinator.proxy.request import CHAT, COMPLETIONS, ClientRequest, Fields
from kvrelay.core.errors import KVRelayError
from kvrelay.core.hashing import media_token, routing_salt
from kvrelay.http.token_ids import TokenId, read_ids

_REMEDY = "start vLLM with --enable-scale-out"
WRONG_TOKENS = f"/tokenize gave other tokens than a ctx prefilled: {_REMEDY}"
_RENDER = "/render"
_MAY_BE_IDS = {COMPLETIONS: "prompt", GENERATE: "token_ids"}
_TOKENIZE_FIELDS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
}


class _Placeholder(Struct):
    offset: int


class _Features(Struct):
    """Both are by kind, such as "image"."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _Rendered(Struct):
    token_ids: list[TokenId]
    features: _Features | None = None


class _Tokens(Struct):
    tokens: list[TokenId]


async def find_tokens(request: ClientRequest, server: Member, patience: float) -> ClientRequest:
    """A route's `/render` gives the very prompt. Where that is off, `/tokenize` comes close."""
    if request.path not in ONE_TOKEN or request.media is Media.REMOTE:
        return request
    fields = request.fields | {"prompt": request.batch[0]} if request.batch else request.fields
    given = fields.get(_MAY_BE_IDS[request.path]) if request.path in _MAY_BE_IDS else None
    tokens, in_doubt = (given and await read_ids(given)) or [], False
    if not tokens and request.path != GENERATE:
        tokens, in_doubt = await _ask_for_tokens(request, fields, server, patience)
    adapter = request.model if server.models.get(request.model or "") else None
    salt = routing_salt(request.get("cache_salt", str), adapter)
    return replace(request, tokens=tokens, salt=salt, doubts_tokens=in_doubt)


async def _ask_for_tokens(
    request: ClientRequest, fields: Fields, server: Member, patience: float
) -> tuple[list[int], bool]:
    """No tokens if the request is bad. True if they may not be those of the prefill."""

    async def ask(path: str, body: object) -> tuple[int, bytes]:
        encoded = msgspec.json.encode(body)
        status, reply = await server.client.fetch("POST", path, patience, encoded, request.id)
        if status >= 500:
            raise KVRelayError(f"it answers POST {path} with {status}")
        return status, reply

    try:
        if _RENDER not in server.absent_routes:
            status, reply = await ask(request.path + _RENDER, fields | {"mm_payload": "none"})
            if status == 200:
                return _with_media(reply), False
            if status not in (403, 404) or b"does not exist" in reply:
                return [], False
            server.absent_routes.add(_RENDER)
        if request.path in (CHAT, COMPLETIONS) and not request.media:
            known = {name: fields[name] for name in _TOKENIZE_FIELDS & fields.keys()}
            status, reply = await ask("/tokenize", known)
            if status != 200:
                return [], False
            return msgspec.json.decode(reply, type=_Tokens).tokens, True
    except (KVRelayError, ValueError, LookupError, RecursionError) as error:
        problem = f"{server.client.name} did not give a prompt's tokens: {error}"
        raise RoutedByLoad(problem) from None
    kind = "with images or other media" if request.media else f"to {request.path}"
    raise RoutedByLoad(f"requests {kind} are routed by load: {_REMEDY}")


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
