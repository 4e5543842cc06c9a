"""How a request picks its tokens, and what one pick looks like."""

from typing import Annotated

import msgspec
from msgspec import Meta

Temperature = Annotated[float, Meta(ge=0, le=100)]
TopK = Annotated[int, Meta(ge=-1, lt=2**31)]
TopP = Annotated[float, Meta(gt=0, le=1)]
MinP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]


class SamplingDefaults(msgspec.Struct, frozen=True, omit_defaults=True):
    """For what a request leaves out: OpenAI's values, or a model's `generation_config.json`."""

    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: TopP = 1.0
    min_p: MinP = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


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
    prompt_logprobs: int | None = None  # the same for each token of the prompt


class SampledToken(msgspec.Struct, frozen=True, array_like=True):
    """A token that was generated, or scored. Log probabilities are from before any setting."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
    rank: int | None = None  # of a prompt's token; the likeliest has 1
