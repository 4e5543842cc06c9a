"""A prompt's tokens. A server makes them for the router, and the legs can then carry them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.coordinator.dialects.vllm.requests import DECODE_ONLY, GENERATE, MESSAGES, ONE_TOKEN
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
_IS_STRING = re.compile(b'"')
_TOKENIZE_FIELDS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
}
# `/render` reads these as the route itself does, and no reply to them needs the prompt's text.
# Others do, as `echo` and `suffix`, or are rendered another way, as Anthropic's `thinking`.
_WORK_WITH_TOKENS = {
    *_TOKENIZE_FIELDS,
    *DECODE_ONLY,
    *("system", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("ignore_eos", "stop_sequences", "stop_token_ids", "skip_special_tokens"),
    *("return_token_ids", "return_tokens_as_token_ids"),
    *("user", "metadata", "priority", "request_id", "cache_salt"),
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


async def find_on_gen(
    request: ClientRequest, gens: list[Member], patience: float
) -> ClientRequest | None:
    """A decoder renders one prompt at a time, since a burst of them would hold up its streams."""
    if not _tokens_will_do(request):
        return None
    able = [g for g in gens if g.admin_url and not (g.is_rendering or _RENDER in g.absent_routes)]
    if not able:
        return None
    gen = min(able, key=lambda gen: gen.requests)
    gen.is_rendering = True
    try:
        tokens = await _render(request, request.fields, gen, patience)
    except RoutedByLoad:
        return None
    finally:
        gen.is_rendering = False
    return _with_tokens(request, tokens, gen, is_exact=True) if tokens else None


async def find(request: ClientRequest, server: Member, patience: float) -> ClientRequest:
    """A route's `/render` makes the prompt as the route does. Else `/tokenize` comes close."""
    if request.path not in ONE_TOKEN or request.media is Media.REMOTE:
        return request
    fields = request.fields | {"prompt": request.batch[0]} if request.batch else request.fields
    given = fields.get(_MAY_BE_IDS[request.path]) if request.path in _MAY_BE_IDS else None
    if (tokens := given and await read_ids(given)) or request.path == GENERATE:
        return _with_tokens(request, tokens or [], server)
    if (rendered := await _render(request, fields, server, patience)) is not None:
        return _with_tokens(request, rendered, server, is_exact=True)
    if request.media or request.path not in (CHAT, COMPLETIONS):
        kind = "with images or other media" if request.media else f"to {request.path}"
        raise RoutedByLoad(f"requests {kind} are routed by load: {_REMEDY}")
    known = {name: fields[name] for name in _TOKENIZE_FIELDS & fields.keys()}
    with _blaming(server):
        status, reply = await _ask(server, "/tokenize", known, request, patience)
        close = msgspec.json.decode(reply, type=_Tokens).tokens if status == 200 else []
    return replace(_with_tokens(request, close, server), doubts_tokens=bool(close))


def leg_fields(
    request: ClientRequest, server: Member, params: Mapping[str, object]
) -> dict[str, object]:
    """Those that make a request a leg, with its tokens if they spare the server its own work.

    A ticket works only for its own tokens, so no tokens that a ctx is given can change an answer.
    """
    maker = request.tokenized_by
    if not (maker and server.admin_url) or (
        "gen" in server.roles and not _renders_like(maker, server, request.model)
    ):
        return {"kv_transfer_params": params}
    if request.path == COMPLETIONS:
        return {"kv_transfer_params": params, "prompt": request.tokens}
    return {"kv_transfer_params": {**params, "prompt_token_ids": request.tokens}}


def _renders_like(maker: Member, gen: Member, model: str | None) -> bool:
    """A gen of other weights may have another template, and rendering checks the length too."""
    return (
        "gen" in maker.roles
        and maker.status.max_seq_len == gen.status.max_seq_len
        and not maker.mismatch(gen, model)
    )


def _tokens_will_do(request: ClientRequest) -> bool:
    """Whether vLLM gives the same reply if it has the prompt's tokens in place of its text."""
    fields = request.fields
    return (
        request.path in (CHAT, COMPLETIONS, MESSAGES)
        and request.hands_off
        and not (request.media or request.batch)
        and _WORK_WITH_TOKENS.issuperset(fields)
        and (request.path != COMPLETIONS or bool(_IS_STRING.match(fields.get("prompt", b""))))
    )


def _with_tokens(
    request: ClientRequest, tokens: list[int], server: Member, is_exact: bool = False
) -> ClientRequest:
    adapter = request.model if server.models.get(request.model or "") else None
    return replace(
        request,
        tokens=tokens,
        salt=routing_salt(request.get("cache_salt", str), adapter),
        tokenized_by=server if is_exact and tokens and _tokens_will_do(request) else None,
    )


async def _render(
    request: ClientRequest, fields: Fields, server: Member, patience: float
) -> list[int] | None:
    """No tokens if the request is bad, and None if the server lacks the route."""
    if _RENDER in server.absent_routes:
        return None
    with _blaming(server):
        body = fields | {"mm_payload": "none"}
        status, reply = await _ask(server, request.path + _RENDER, body, request, patience)
        if status == 200:
            return _with_media(reply)
    if status not in (403, 404) or b"does not exist" in reply:
        return []
    server.absent_routes.add(_RENDER)
    return None


async def _ask(
    server: Member, path: str, body: object, request: ClientRequest, patience: float
) -> tuple[int, bytes]:
    encoded = msgspec.json.encode(body)
    status, reply = await server.client.fetch("POST", path, patience, encoded, request.id)
    if status >= 500:
        raise KVRelayError(f"it answers POST {path} with {status}")
    return status, reply


@contextmanager
def _blaming(server: Member) -> Iterator[None]:
    try:
        yield
    except (KVRelayError, ValueError, LookupError, RecursionError) as error:
        problem = f"{server.client.name} did not give a prompt's tokens: {error}"
        raise RoutedByLoad(problem) from None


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
