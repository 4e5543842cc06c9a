"""vLLM's routes, and what a request's fields mean for its hand-off."""

from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.proxy.media import Media, media_in
from kvrelay.coordinator.proxy.request import (
    CHAT,
    COMPLETIONS,
    HANDOFF_FIELDS,
    NULL,
    UNREADABLE,
    ClientRequest,
    Fields,
    decode_fields,
    not_for_clients,
)
from kvrelay.core.errors import BadRequest
from kvrelay.core.relayed import MAX_CHOICES

MESSAGES, RESPONSES, GENERATE = "/v1/messages", "/v1/responses", "/inference/v1/generate"
CHAT_BATCH = f"{CHAT}/batch"

# What makes a request a prefill leg, on each route that takes hand-offs.
ONE_TOKEN: dict[str, dict[str, object]] = {
    COMPLETIONS: {"max_tokens": 1},
    CHAT: {"max_tokens": 1},
    MESSAGES: {"max_tokens": 1},
    RESPONSES: {"max_output_tokens": 1, "store": False},
    GENERATE: {"sampling_params": {"max_tokens": 1}},
}
# These cannot change the prompt. Gen samples anew if one would have changed ctx's token.
DECODE_ONLY = {
    *("stream", "stream_options", "n", "max_completion_tokens", "min_tokens"),
    *("stop", "structured_outputs", "logprobs", "top_logprobs", "logprob_token_ids"),
}
_LEG_FIELDS = HANDOFF_FIELDS | {"ec_transfer_params"}
_MAY_KEEP_FROM_PREFILL = {
    *("previous_response_id", "background", "truncation", "truncate_prompt_tokens"),
    *("prompt_logprobs", "echo", "prompt_embeds", "use_beam_search"),
}
_READ_NO_CACHE = "prompt_logprobs", "prompt_logprob_token_ids", "skip_reading_prefix_cache"
_FALSE, _ONE = Raw(b"false"), Raw(b"1")


def check(request: ClientRequest, http: web.Request) -> ClientRequest:
    fields, sampling = request.fields, _sampling_of(request)
    request.refuse(_LEG_FIELDS)
    # vLLM keeps these beside the hand-off's parameters.
    if sampling or "vllm_xargs" in fields:
        extras = _object_in(fields, "vllm_xargs") | _object_in(sampling, "extra_args")
        if given := _LEG_FIELDS.intersection(extras):
            raise not_for_clients(min(given))
    media = media_in(fields)
    previous = request.get("previous_response_id", str) if request.path == RESPONSES else None
    return replace(
        request,
        media=media,
        hands_off=media is not Media.REMOTE and _gains_from_prefill(request, sampling),
        # A loan is for one prompt, and a lender could not find an image's blocks by their tokens.
        can_borrow=not (request.batch or media),
        stored_id=previous,
        # The header would override the body's id, which a client may later abort by.
        sends_id="request_id" not in fields or "X-Request-Id" in http.headers,
    )


def has_siblings(request: ClientRequest) -> bool:
    """Whether it has several prompts or choices."""
    choices = _sampling_of(request).get("n") or request.fields.get("n", NULL)
    return bool(request.batch) or choices not in (NULL, _ONE)


def least_choices(request: ClientRequest) -> int:
    """That its stream must finish. Prompts that are given as embeddings are not counted."""
    if request.path not in (COMPLETIONS, CHAT) or request.get("use_beam_search", bool):
        return 1
    return max(1, len(request.batch)) * (request.get("n", int) or 1)


def _gains_from_prefill(request: ClientRequest, sampling: Fields) -> bool:
    """False where gen would compute the prompt anyway, or where ctx would see another."""
    if request.path not in ONE_TOKEN or len(request.batch) > MAX_CHOICES:
        return False
    if request.path == GENERATE:
        return all(sampling.get(name, NULL) in (NULL, _FALSE) for name in _READ_NO_CACHE)
    if _MAY_KEEP_FROM_PREFILL.isdisjoint(request.fields):
        return True
    if request.path == RESPONSES:
        # The first two keep state on gen. The last cuts the prompt to fit the output's length.
        stateful = request.has("previous_response_id") or request.get("background", bool)
        return not (stateful or request.get("truncation", str) == "auto")
    scores_prompt = request.has("prompt_logprobs") or (
        request.get("echo", bool) and (request.path == CHAT or request.has("logprobs"))
    )
    return not (
        scores_prompt
        or request.has("prompt_embeds")
        or request.get("use_beam_search", bool)
        or request.get("truncate_prompt_tokens", int) == -1  # to fit the output's length
    )


def _sampling_of(request: ClientRequest) -> Fields:
    return _object_in(request.fields, "sampling_params") if request.path == GENERATE else {}


def _object_in(fields: Fields, name: str) -> Fields:
    try:
        return decode_fields(fields[name]) if fields.get(name, NULL) != NULL else {}
    except UNREADABLE:
        raise BadRequest(f"{name} must be an object") from None
