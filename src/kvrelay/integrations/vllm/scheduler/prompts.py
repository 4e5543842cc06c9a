"""The part of a request's prompt that is handed off, and what identifies it."""

from typing import Any

from kvrelay.core.hashing import prompt_digest

VllmRequest = Any


def digest_of(request: VllmRequest, num_tokens: int | None = None) -> bytes:
    """Equal tokens have other KV under another adapter, or where they stand for other media."""
    context = (
        request.cache_salt or None,
        request.lora_request and request.lora_request.lora_name,
        [feature.identifier for feature in request.mm_features or ()],
        request.prompt_embeds is None,
    )
    return prompt_digest((request.prompt_token_ids or ())[:num_tokens], ascii(context))


def prompt_left(request: VllmRequest) -> int:
    return int(max(0, request.num_prompt_tokens - request.num_computed_tokens))


def count_as_cached(request: VllmRequest, tokens: int) -> None:
    """Have `usage` count only these, and the local ones, where vLLM would count all that it loads.

    It takes the rest of the prompt to be newly written to the cache, as one server would.
    """
    if stats := request.prefill_stats:
        stats.num_cached_tokens = max(stats.num_local_cached_tokens, tokens)


def stop_before_last_token(request: VllmRequest) -> None:
    """Have vLLM prefill all but the last token, and then stop.

    A decoder computes that token for its logits. It needs the recurrent state and the windows as
    they were before it, and a whole prefill has overwritten or dropped those. vLLM has no call for
    this, and its own connectors edit the request in the same way.
    """
    params = request.sampling_params
    if request.num_prompt_tokens < 2 or params is None or params.skip_reading_prefix_cache:
        return  # a decoder will load nothing
    del request.prompt_token_ids[-1], request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    request.block_hashes.clear()
    request.update_block_hashes()
