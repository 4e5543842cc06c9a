"""OpenAI's replies, and the `Delta` that they are made from."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from kvrelay.builtin.openai.requests import KVTransferParams
from kvrelay.core.handoff import DisaggregatedParams, Timings
from kvrelay.core.ticket import Ticket
from kvrelay.core.usage import Usage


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
        """Their log probabilities must have been taken out."""
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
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


class Completion(Struct, omit_defaults=True):
    """A whole reply or one chunk of a stream, of either route."""

    id: str
    object: str
    created: int
    model: str
    choices: Sequence[Choice | Raw]
    usage: Usage | None = None
    kv_transfer_params: KVTransferParams | None = None
    prompt_logprobs: PromptLogprobs | None = None  # where vLLM has them in a whole chat
