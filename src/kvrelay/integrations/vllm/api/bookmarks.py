"""Tells a coordinator the tokens behind a stream's events, and replays them on another server.

Every route makes its events of the engine's outputs. Given the same outputs, cut in the same
places, its parsers reach the same state and it writes the same events. So no route is known here.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from kvrelay.core.errors import TransferError
from kvrelay.core.hashing import prompt_digest
from kvrelay.core.relayed import Bookmark, PromptSeen
from kvrelay.core.transfer_params import TransferParams

Output = Any  # vLLM's RequestOutput
Outputs = AsyncGenerator[Output, None]

# The current request's bookmarks, each with a comma. None if it has not asked for them.
unsent = ContextVar[bytearray | None]("unsent", default=None)

_REPLAYED_AT_ONCE = 64  # then the server's other streams have a turn
_encode = msgspec.json.Encoder().encode


def mark_outputs(engine: Any) -> None:
    generate = engine.generate

    def generate_marked(prompt: Any, sampling_params: Any, *args: Any, **options: Any) -> Any:
        outputs = partial(generate, prompt, sampling_params, *args, **options)
        if (marks := unsent.get()) is None or sampling_params.output_kind.name != "DELTA":
            return outputs()  # a prefill leg has the client's headers, but is no stream
        extras = sampling_params.extra_args or {}
        params: TransferParams = extras.get("kv_transfer_params") or TransferParams()
        if earlier := msgspec.convert(params.pop("bookmarks", []), list[Bookmark]):
            params["output_token_ids"] = [token for each in earlier for token in each.tokens]
        return _marked(outputs(), earlier, marks)

    engine.generate = generate_marked


async def _marked(outputs: Outputs, earlier: list[Bookmark], marks: bytearray) -> Outputs:
    prompt = earlier[0].prompt if earlier else None

    def passed_on(output: Output, is_new: bool = True) -> Output:
        nonlocal prompt
        bookmark = Bookmark(list(output.outputs[0].token_ids), len(output.outputs[0].text))
        if not prompt:
            counts = output.num_cached_tokens, output.num_cache_creation_tokens
            prompt = bookmark.prompt = PromptSeen(_digest_of(output), *counts)
        if is_new and bookmark.tokens:
            marks.extend(_encode(bookmark) + b",")
        output.num_cached_tokens = prompt.cached_tokens  # so that `usage` shows no break
        output.num_cache_creation_tokens = prompt.newly_cached_tokens
        return output

    async with aclosing(outputs):
        if prompt:
            whole = await _at_least(outputs, sum(len(each.tokens) for each in earlier))
            if _digest_of(whole) != prompt.digest:  # as when its template holds the date
                raise TransferError("this server has made another prompt of the resumed request")
            for number, piece in enumerate(_cut(whole, earlier)):
                yield passed_on(piece, is_new=number >= len(earlier))
                if not number % _REPLAYED_AT_ONCE:
                    await asyncio.sleep(0)
        async for output in outputs:
            yield passed_on(output)


def _digest_of(output: Output) -> str:
    return prompt_digest(output.prompt_token_ids, None).hex()


async def _at_least(outputs: Outputs, tokens: int) -> Output:
    """They come at once, unless the connector has left the engine to generate them again."""
    whole = await anext(outputs)
    while len(whole.outputs[0].token_ids) < tokens and not whole.finished:
        whole.add(await anext(outputs), aggregate=True)
    return whole


def _cut(whole: Output, bookmarks: list[Bookmark]) -> Iterator[Output]:
    """The last piece has all that is left, and the end of the answer if that has come."""
    [answer], token, character = whole.outputs, 0, 0

    def piece(tokens: slice, text: slice, is_last: bool) -> Output:
        part = replace(
            answer,
            token_ids=answer.token_ids[tokens],
            text=answer.text[text],
            logprobs=answer.logprobs and answer.logprobs[tokens],
        )
        output = copy(whole)
        if not is_last:
            output.finished, part.finish_reason, part.stop_reason = False, None, None
        output.outputs = [part]
        return output

    for bookmark in bookmarks:
        next_token, next_character = token + len(bookmark.tokens), character + bookmark.characters
        if next_token >= len(answer.token_ids):
            break
        yield piece(slice(token, next_token), slice(character, next_character), is_last=False)
        token, character = next_token, next_character
    yield piece(slice(token, None), slice(character, None), is_last=True)
