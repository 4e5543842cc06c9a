"""Tokenizes only the new turns of a conversation.

A tokenizer first splits its text at the special tokens, and then treats each part by itself. So
the tokens of a chat are those of its parts, if it is cut just before the template's special tokens.
"""

import asyncio
import re
from array import array
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from hashlib import sha256
from itertools import chain
from typing import Any

from cachetools import LRUCache

from kvrelay.integrations.vllm.api.words import ParallelEncoder

_KEPT_TOKENS = 1 << 24  # 64 MiB
_TOKENS_OF_AN_ENTRY = 100  # its own memory
_NOT_TEXT = "prompt_token_ids", "prompt_embeds", "encoder_prompt"
_chat_salt = ContextVar[str | None]("chat_salt", default=None)  # None unless a chat is rendered


class TurnCache:
    def __init__(
        self, cuts: re.Pattern[str], encode: Callable[[list[str]], Awaitable[Any]]
    ) -> None:
        self._cuts, self._encode = cuts, encode
        self._kept = LRUCache[bytes, "array[int]"](
            _KEPT_TOKENS, getsizeof=lambda tokens: len(tokens) + _TOKENS_OF_AN_ENTRY
        )

    async def tokenize(self, text: str, salt: str) -> list[int]:
        """Each salt has its own entries, or the time taken would tell what others have sent."""
        parts, salted = self._cuts.split(text), ascii(salt).encode()
        keys = [sha256(salted + part.encode(errors="surrogatepass")).digest() for part in parts]
        found = {key: self._kept[key] for key in keys if key in self._kept}
        if new := {key: part for key, part in zip(keys, parts, strict=True) if key not in found}:
            for key, tokens in zip(new, await self._encode(list(new.values())), strict=True):
                found[key] = array("I", tokens)
                if len(tokens) < _KEPT_TOKENS // 2:
                    self._kept[key] = found[key]
        return list(chain.from_iterable(found[key] for key in keys))


def safe_cuts(tokenizer: Any) -> re.Pattern[str] | None:
    """Matches before each special token that is sure to begin a part. None if there is none."""
    if not getattr(tokenizer, "is_fast", False) or getattr(tokenizer, "split_special_tokens", True):
        return None
    added = tokenizer.added_tokens_decoder.values()
    if any(token.single_word for token in added):  # it would look past the end of its part
        return None
    inside_tokens = {character for token in added for character in token.content[1:]}
    template = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    safe = [
        token.content
        for token in added
        if token.special and not (token.normalized or token.content[0] in inside_tokens)
        if token.content in template and not token.content[0].isspace()
        if not any(other.lstrip for other in added if other.content[0] == token.content[0])
    ]
    return re.compile(f"(?={'|'.join(map(re.escape, safe))})") if safe else None


def remember_tokens(renderer: Any) -> None:
    if not (cuts := safe_cuts(renderer.tokenizer)):
        return
    render, tokenize = renderer.render_chat_async, renderer.tokenize_prompt_async
    encoder = ParallelEncoder(renderer.tokenizer.backend_tokenizer)
    cache = TurnCache(cuts, lambda parts: asyncio.to_thread(encoder.encode, parts))

    async def render_with_salt(*args: Any, **options: Any) -> Any:
        before = _chat_salt.set((options.get("prompt_extras") or {}).get("cache_salt") or "")
        try:
            return await render(*args, **options)
        finally:
            _chat_salt.reset(before)

    async def tokenize_by_turns(prompt: Any, params: Any) -> Any:
        """vLLM then checks the tokens, as it would a client's."""
        salt, is_text = _chat_salt.get(), prompt.keys().isdisjoint(_NOT_TEXT)
        if salt is not None and is_text and _wants_plain_tokens(params):
            prompt = params.apply_pre_tokenization(renderer.tokenizer, prompt)
            tokens = await cache.tokenize(prompt["prompt"], salt)
            most = params.get_encode_kwargs()["max_length"]
            prompt = {"prompt_token_ids": tokens[:most], **prompt}
        return await tokenize(prompt, params)

    renderer.render_chat_async, renderer.tokenize_prompt_async = render_with_salt, tokenize_by_turns


def _wants_plain_tokens(params: Any) -> bool:
    cuts_prompt = params.truncate_prompt_tokens is not None
    return not (cuts_prompt or params.add_special_tokens or params.return_token_offsets)
