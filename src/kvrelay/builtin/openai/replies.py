"""OpenAI's replies, and the `Delta` that they are made from and read back into."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import UNSET, Struct, UnsetType

from kvrelay.core.handoff import DisaggregatedParams, KVTransferParams, Timings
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


class TokenLogprob(Struct):
    token: str
    logprob: float | None  # nothing predicts a prompt's first token
    bytes: list[int] | None = None
    top_logprobs: list[Alternative] = []


class PromptLogprob(Struct):
    """vLLM's form. Each token of a prompt has a few, by id: its own, then the likeliest."""

    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, PromptLogprob] | None]


class FunctionCall(Struct):
    name: str
    arguments: str  # JSON


class ToolCall(Struct, omit_defaults=True):
    id: str
    type: str
    function: FunctionCall
    index: int | None = None  # in a stream


class Delta(Struct):
    """The next piece of one choice. `text` is exactly what `token_ids` made safe to send.

    Pieces without `token_ids` may come first, and tell of the prompt.
    """

    text: str = ""
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] | None = None
    finish_reason: str | None = None  # marks the last piece, which alone has the fields below
    usage: Usage | None = None
    timings: Timings | None = None
    ticket: Ticket | None = None
    # Any piece may have these.
    reasoning: str = ""
    tool_calls: list[ToolCall] = []  # each is whole
    prompt_logprobs: PromptLogprobs | None = None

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
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.tool_calls],
            [entry for piece in pieces for entry in piece.prompt_logprobs or ()] or None,
        )


class Logprobs(Struct, omit_defaults=True):
    """Chat has `content`; a completion has the other four."""

    content: list[TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None

    @classmethod
    def in_columns(cls, entries: list[TokenLogprob], offset: int) -> "Logprobs":
        return cls(
            tokens=[entry.token for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=list(map(_by_token, entries)),
            text_offset=list(accumulate((len(e.token) for e in entries[:-1]), initial=offset)),
        )

    def entries(self) -> list[TokenLogprob]:
        columns = self.tokens or (), self.token_logprobs or (), self.top_logprobs or ()
        return self.content or [
            TokenLogprob(token, logprob, None, [Alternative(*it) for it in (top or {}).items()])
            for token, logprob, top in zip(*columns, strict=False)
        ]


def _by_token(entry: TokenLogprob) -> dict[str, float] | None:
    if entry.logprob is None:
        return None
    return {other.token: other.logprob for other in entry.top_logprobs} | {
        entry.token: entry.logprob
    }


class ChatText(Struct, omit_defaults=True):
    role: str | None = None
    content: str | UnsetType | None = UNSET
    # Clients know one name or the other: vLLM's, or DeepSeek's and SGLang's.
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None

    @classmethod
    def piece(cls, delta: Delta) -> "ChatText":
        reasoning = delta.reasoning or None
        return cls(None, delta.text, reasoning, reasoning, delta.tool_calls or None)

    @classmethod
    def whole(cls, delta: Delta) -> "ChatText":
        reasoning = delta.reasoning or None
        calls = [ToolCall(call.id, call.type, call.function) for call in delta.tool_calls]
        content = None if calls and not delta.text else delta.text
        return cls("assistant", content, reasoning, reasoning, calls or None)


_NO_CHAT = ChatText()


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
    prompt_logprobs: PromptLogprobs | None = None

    def as_delta(self) -> Delta:
        chat = self.delta or self.message or _NO_CHAT
        return Delta(
            chat.content or self.text or "",
            self.token_ids or [],
            self.logprobs.entries() if self.logprobs else None,
            self.finish_reason,
            timings=self.timings,
            reasoning=chat.reasoning or "",
            tool_calls=chat.tool_calls or [],
            prompt_logprobs=self.prompt_logprobs,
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
    prompt_logprobs: PromptLogprobs | None = None  # where vLLM has them in a whole chat


class Tokenized(Struct):
    """The answer to `tokenize_only`."""

    prompt_token_ids: list[int]
