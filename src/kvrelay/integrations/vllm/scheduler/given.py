"""Given tokens: the beginning of an answer that another server has sampled.

They are the prefill's first token, or all that a resumed stream's client has. The request takes
them as its own output, and vLLM then goes on from them as it does after a preemption.
"""

from hashlib import sha256

import msgspec
from msgspec import Struct

from kvrelay.core.transfer_params import TransferParams
from kvrelay.integrations.vllm.scheduler.prompts import VllmRequest
from kvrelay.integrations.vllm.settings import Settings

# Of vLLM's sampling parameters. Any other, known to us or not, may decide the first token.
_AFTER_SAMPLING = {
    *("max_tokens", "stop", "include_stop_str_in_output", "output_text_buffer_length"),
    *("output_kind", "stream_interval", "skip_clone"),
}


class _FirstToken(Struct, array_like=True):
    token: int
    sampled_by: bytes


def can_continue(request: VllmRequest, settings: Settings) -> bool:
    """Whether its tokens alone restore all that its next one depends on."""
    params = request.sampling_params
    if not (settings.continues_answers and params) or request.prompt_embeds is not None:
        return False
    has_generator = params.sampling_type.name == "RANDOM_SEED" and settings.has_older_runner
    return not (has_generator or params.skip_reading_prefix_cache)


def answer_so_far(params: TransferParams, request: VllmRequest, settings: Settings) -> list[int]:
    """Of a resumed stream. None if vLLM has to generate it again."""
    tokens = params.get("output_token_ids", [])
    is_usable = tokens and max(tokens) < settings.vocab_size and can_continue(request, settings)
    return tokens if is_usable else []


def first_token_payload(request: VllmRequest, settings: Settings) -> bytes:
    """For the lease of a prefill that has ended. Empty if a decoder has to sample for itself."""
    if not (_shares_first_token(request, settings) and request.num_output_tokens):
        return b""
    first = _FirstToken(request.output_token_ids[0], _sampling_digest(request, settings))
    return msgspec.msgpack.encode(first)


def first_token_in(payload: bytes, request: VllmRequest, settings: Settings) -> list[int]:
    """None unless this request would have drawn it in the same way.

    The token itself has no say in that, or some would become less likely than they should be.
    """
    if not (payload and _shares_first_token(request, settings)) or request.num_output_tokens:
        return []
    first = msgspec.msgpack.decode(payload, type=_FirstToken)
    return [first.token] if first.sampled_by == _sampling_digest(request, settings) else []


def _shares_first_token(request: VllmRequest, settings: Settings) -> bool:
    return (
        can_continue(request, settings)
        and not settings.stops_short
        and not request.use_structured_output
        and request.sampling_params.num_logprobs is None
    )


def _sampling_digest(request: VllmRequest, settings: Settings) -> bytes:
    params = request.sampling_params
    fields = msgspec.structs.asdict(params) | {
        "masked_tokens": list(settings.masked_tokens),
        "min_tokens": params.min_tokens > 0,
        "extra_args": (params.extra_args or {}) | {"kv_transfer_params": None},
    }
    deciding = [(name, value) for name, value in fields.items() if name not in _AFTER_SAMPLING]
    return sha256(ascii(deciding).encode()).digest()
