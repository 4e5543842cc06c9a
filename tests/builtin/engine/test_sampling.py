import math
import random
from types import SimpleNamespace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvrelay.builtin.model.batch import TokenRequest
from kvrelay.builtin.model.sampling import sample
from kvrelay.core.sampling import SampledToken, SamplingParams

EOS = 0
LOGITS = [3.0, 2.5, 2.0, 1.0, 0.0, -1.0, -2.0, -4.0]
DRAWS = 8000


def pick(device, logits=LOGITS, prompt=(7,), output=(), **settings):
    request = TokenRequest(SamplingParams(**settings), [*prompt, *output], len(prompt))
    return sample(torch.tensor([logits], device=device), [request], {EOS})[0]


def frequencies(device, requests):
    logits = torch.tensor([LOGITS], device=device).expand(len(requests), -1)
    tokens = torch.tensor([token.token_id for token in sample(logits, requests, {EOS})])
    return tokens.bincount(minlength=len(LOGITS)) / len(requests)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0),
        ({"temperature": 1e-45}, 0),
        ({"temperature": 2.0, "top_p": 0.0}, 0),
        ({"temperature": 2.0, "top_k": 1}, 0),
        ({"temperature": 2.0, "min_p": 1.0}, 0),
        ({"logit_bias": {0: -1.0, 5: 3.6}}, 5),
        ({"min_tokens": 2, "output": [7]}, 1),
        ({"min_tokens": 2, "output": [7], "stop_token_ids": (1,)}, 2),
        ({"min_tokens": 2, "output": [7, 7]}, 0),
        ({"presence_penalty": 0.6, "output": [0]}, 1),
        ({"presence_penalty": 0.4, "output": [0, 0]}, 0),
        ({"frequency_penalty": 0.4, "output": [0, 0]}, 1),
        ({"frequency_penalty": -1.1, "output": [3, 3]}, 3),
        ({"presence_penalty": 2.0, "frequency_penalty": 2.0, "prompt": [0]}, 0),
        ({"repetition_penalty": 2.0, "prompt": [0], "output": [1]}, 2),
        ({"repetition_penalty": 1.1, "prompt": [0, 0, 0]}, 0),
    ],
    ids=str,
)
def test_each_setting_moves_the_pick(device, settings, expected):
    assert pick(device, **settings) == SampledToken(expected)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_k": 10**30}, []),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 4, "top_p": 0.65}, [TopKLogitsWarper(4), TopPLogitsWarper(0.65)]),
        ({"repetition_penalty": 3.0}, [RepetitionPenaltyLogitsProcessor(3.0)]),
    ],
)
def test_draws_follow_transformers_distribution(device, settings, warpers):
    tokens, scores = [1, 5], torch.tensor([LOGITS]) / 1.5
    for warper in warpers:
        scores = warper(torch.tensor([tokens]), scores)
    expected = scores.softmax(-1)[0]
    params = [SamplingParams(temperature=1.5, seed=seed, **settings) for seed in range(DRAWS)]
    found = frequencies(device, [TokenRequest(each, tokens, 2) for each in params])
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("seed", [0, -1, 2**64 + 5, None])
def test_successive_positions_draw_independently(device, seed):
    params = SamplingParams(temperature=1.0, seed=seed)
    requests = [TokenRequest(params, range(n if seed is not None else 1), 0) for n in range(DRAWS)]
    expected = torch.tensor(LOGITS).softmax(-1)
    torch.testing.assert_close(frequencies(device, requests), expected, atol=0.04, rtol=0)


def test_a_row_is_sampled_alike_alone_on_the_cpu_and_in_any_batch(device):
    rng = random.Random(0)
    choices = {
        "temperature": [0.0, 0.7, 1.5],
        "top_k": [0, 5],
        "top_p": [1.0, 0.8],
        "min_p": [0.0, 0.1],
        "min_tokens": [0, 100],
        "presence_penalty": [0.0, 1.0],
        "frequency_penalty": [0.0, 0.5],
        "repetition_penalty": [1.0, 1.5],
        "logit_bias": [{}, {3: 2.0, 1: -1.0}],
    }
    requests = [
        TokenRequest(
            SamplingParams(seed=seed, **{key: rng.choice(of) for key, of in choices.items()}),
            rng.choices(range(50), k=rng.randrange(5, 40)),
            5,
        )
        for seed in range(200)
    ]
    logits = torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    alone = [sample(row[None], [r], {EOS})[0] for row, r in zip(logits, requests, strict=True)]
    assert sample(logits.to(device), requests, {EOS}) == alone


def test_logprobs_are_the_models_own(device):
    total = math.log(sum(map(math.exp, LOGITS)))
    token = pick(device, logprobs=2, logit_bias={4: 100.0}, temperature=0.5)
    assert (token.token_id, token.logprob) == (4, pytest.approx(-total))
    assert token.top_logprobs == ((0, pytest.approx(3 - total)), (1, pytest.approx(2.5 - total)))

    requests = [TokenRequest(SamplingParams(logprobs=n), [1], 1) for n in (None, 0, 20)]
    none, own, every = sample(torch.tensor([LOGITS] * 3, device=device), requests, {EOS})
    assert none == SampledToken(0)
    assert (own.logprob, own.top_logprobs) == (pytest.approx(3 - total), ())
    assert len(every.top_logprobs) == len(LOGITS)


def test_a_constraint_binds_its_own_row_and_outranks_min_tokens(device):
    def only(*tokens):
        mask = sum(1 << token for token in tokens).to_bytes(4, "little")
        return SimpleNamespace(allowed=lambda *_: mask)

    requests = [
        TokenRequest(SamplingParams(), [7], 1),
        TokenRequest(SamplingParams(logit_bias={1: 100}), [7], 1, only(4, 6)),
        TokenRequest(SamplingParams(temperature=9, top_k=2, top_p=0.5), [7], 1, only(7)),
        TokenRequest(SamplingParams(min_tokens=5), [7], 1, only(EOS, 5)),
        TokenRequest(SamplingParams(min_tokens=5, temperature=0.01), [7], 1, only(EOS)),
    ]
    logits = torch.tensor([LOGITS], device=device).expand(len(requests), -1)
    assert [token.token_id for token in sample(logits, requests, {EOS})] == [0, 4, 7, 5, EOS]
