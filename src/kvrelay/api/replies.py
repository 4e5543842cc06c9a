"""OpenAI's replies, and the `Delta` that they are made from and read back into."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from kvrelay.api.handoff import DisaggregatedParams, KVTransferParams, Timings
from kvrelay.core.ticket import Ticket


class PromptDetails(Struct):
    cached_tokens: int = 0


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails | None = None

    @classmethod
    def of(cls, prompt: int, completion: int, cached: int = 0) -> "Usage":
        return cls(prompt, completion, prompt + completion, PromptDetails(min(cached, prompt)))

    @property
    def cached_tokens(self) -> int:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else 0


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative] = []


class Delta(Struct):
    """The next piece of one choice. `text` is exactly what `token_ids` made safe to send."""

    text: str = ""
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] | None = None
    finish_reason: str | None = None  # marks the last piece, which alone has the fields below
    usage: Usage | None = None
    timings: Timings | None = None
    ticket: Ticket | None = None

    @classmethod
    def joined(cls, pieces: Sequence["Delta"]) -> "Delta":
        last = pieces[-1]
        if len(pieces) == 1:
            return last
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [entry for piece in pieces for entry in piece.logprobs or ()] or None,
            last.finish_reason,
            last.usage,
            last.timings,
            last.ticket,
        )


class Logprobs(Struct, omit_defaults=True):
    """Chat has `content`; a completion has the other four."""

    content: list[TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: list[dict[str, float]] | None = None
    text_offset: list[int] | None = None

    @classmethod
    def in_columns(cls, entries: list[TokenLogprob], offset: int) -> "Logprobs":
        return cls(
            tokens=[entry.token for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=[{a.token: a.logprob for a in (*e.top_logprobs, e)} for e in entries],
            text_offset=list(accumulate((len(e.token) for e in entries[:-1]), initial=offset)),
        )

    def entries(self) -> list[TokenLogprob]:
        columns = self.tokens or (), self.token_logprobs or (), self.top_logprobs or ()
        return self.content or [
            TokenLogprob(token, logprob, None, [Alternative(*item) for item in top.items()])
            for token, logprob, top in zip(*columns, strict=False)
        ]


class ChatText(Struct, omit_defaults=True):
    role: str | None = None
    content: str | None = None


class Choice(Struct, omit_defaults=True):
    index: int
    logprobs: Logprobs | None
    finish_reason: str | None
    text: str | None = None
    message: ChatText | None = None
    delta: ChatText | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    disaggregated_params: DisaggregatedParams | None = None
    timings: Timings | None = None

    def as_delta(self) -> Delta:
        chat = self.delta or self.message
        return Delta(
            (chat.content if chat else self.text) or "",
            self.token_ids or [],
            self.logprobs.entries() if self.logprobs else None,
            self.finish_reason,
            timings=self.timings,
        )


class Completion(Struct, omit_defaults=True):
    """A whole reply or one chunk of a stream, of either route."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    kv_transfer_params: KVTransferParams | None = None
