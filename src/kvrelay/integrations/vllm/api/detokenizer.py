"""Spares a request's first token the decoding of its whole prompt.

A token's text depends on the few tokens before it. vLLM's quick detokenizer is given all of them,
and decodes them twice when the first token comes.
"""

from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 32  # vLLM's other detokenizer keeps 7


def shorten_context(output_processor: Any) -> None:
    add_request = output_processor.add_request

    def add_and_shorten(request: Any, *more: Any, **named: Any) -> None:
        is_new = request.request_id not in output_processor.request_states
        add_request(request, *more, **named)
        own = output_processor.request_states[request.request_id].detokenizer
        if is_new and isinstance(getattr(own, "stream", None), DecodeStream):
            tokens, skips = request.prompt_token_ids or [], own.skip_special_tokens
            own.stream = short_stream(own.tokenizer, tokens, skips) or own.stream

    output_processor.add_request = add_and_shorten


def short_stream(tokenizer: Any, prompt: list[int], skips_special_tokens: bool) -> Any:
    """None if the prompt's end is no context, since it has no text or cuts a character."""
    end = prompt[-_CONTEXT_TOKENS:]
    text = tokenizer.decode(end, skip_special_tokens=skips_special_tokens)
    if not text.strip() or "\N{REPLACEMENT CHARACTER}" in text:
        return None
    return DecodeStream(ids=end, skip_special_tokens=skips_special_tokens)
