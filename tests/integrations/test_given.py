"""Which tokens of another server a request takes as its own output."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import msgspec
import pytest

from kvrelay.core.config import WorkerConfig
from kvrelay.core.transfer_params import read_params
from kvrelay.integrations.vllm.scheduler.given import (
    answer_so_far,
    first_token_in,
    first_token_payload,
)
from kvrelay.integrations.vllm.settings import Settings
from tests.integrations.engines import request

SETTINGS = Settings(config=WorkerConfig(), roles=("gen",), continues_answers=True)


class Sampling(msgspec.Struct):
    temperature: float = 1
    seed: int | None = None
    max_tokens: int = 1
    min_tokens: int = 0
    stop: str | None = None
    num_logprobs: int | None = None
    skip_reading_prefix_cache: bool = False
    extra_args: Any = None
    never_heard_of: int = 0

    @property
    def sampling_type(self):
        return SimpleNamespace(name="RANDOM" if self.seed is None else "RANDOM_SEED")


def taken(ctx=None, gen=None, has_grammar=False, masked_by_gen=(), **settings):
    def leg(sampling, output):
        outputs = {"output_token_ids": output, "num_output_tokens": len(output)}
        own = {"sampling_params": Sampling(**sampling or {}), "use_structured_output": has_grammar}
        return request("key", 10, {}, **own, **outputs)

    settings = replace(SETTINGS, **settings)
    payload = first_token_payload(leg(ctx, [7]), settings)
    return first_token_in(payload, leg(gen, []), replace(settings, masked_tokens=masked_by_gen))


def test_a_first_token_is_taken_if_the_decoder_would_have_drawn_it_alike():
    own_leg = {"extra_args": {"kv_transfer_params": {"tickets": []}}}
    assert taken(gen={"max_tokens": 99, "stop": "x", **own_leg}) == [7]
    assert taken({"min_tokens": 1}, {"min_tokens": 5}) == [7]
    assert taken({"seed": 1}, {"seed": 1}, has_older_runner=False) == [7]


@pytest.mark.parametrize(
    "difference",
    [
        {"gen": {"temperature": 0}},
        {"gen": {"min_tokens": 1}},
        {"gen": {"never_heard_of": 1}},
        {"gen": {"extra_args": {"for_a_logits_processor": 1}}},
        {"masked_by_gen": [9]},
        {"ctx": {"seed": 1}, "gen": {"seed": 2}, "has_older_runner": False},
        {"ctx": {"seed": 1}, "gen": {"seed": 1}},  # the decoder's generator would lag
        {"ctx": {"num_logprobs": 0}, "gen": {"num_logprobs": 0}},
        {"has_grammar": True},
        {"stops_short": True},
        {"continues_answers": False},
    ],
    ids=str,
)
def test_else_the_decoder_draws_its_own(difference):
    assert taken(**difference) == []


@pytest.mark.parametrize("tokens", [[1, 256], [-1], [1.5], "1", [[1]], None])
def test_tokens_that_no_model_has_are_ignored(tokens):
    def resumed_from(tokens):
        resumed = request("key", 10, {"output_token_ids": tokens}, sampling_params=Sampling())
        params = read_params(resumed.kv_transfer_params)
        return answer_so_far(params, resumed, replace(SETTINGS, vocab_size=256))

    assert resumed_from([1, 255]) == [1, 255]
    assert resumed_from(tokens) == []
