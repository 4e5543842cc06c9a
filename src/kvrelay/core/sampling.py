"""How a request picks its tokens, and what one pick looks like."""

import msgspec

__all__ = ["SampledToken", "SamplingParams"]


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's generation settings, already validated. The defaults are greedy."""

    max_tokens: int = 16
    min_tokens: int = 0  # until then, end-of-sequence and stop tokens cannot be picked
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()

    temperature: float = 0.0
    top_k: int = 0  # 0 or less keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    presence_penalty: float = 0.0  # these two look at the output alone
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one at the prompt too
    logit_bias: dict[int, float] = {}

    logprobs: int | None = None  # how many alternatives to report; 0 is the picked token alone


class SampledToken(msgspec.Struct, frozen=True, array_like=True):
    """One generated token. Log probabilities are the model's own, before any setting applies."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
