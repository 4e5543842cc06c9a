"""From logits to tokens, for a whole batch at once.

A draw is the largest of logit plus Gumbel noise, and the noise is a hash of the seed, the position
and the token id. So it needs no state, and is the same on any worker and in any batch.
"""

import itertools
import random
from collections.abc import Collection, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.builtin.model.batch import Score, TokenRequest
from kvrelay.core.sampling import SampledToken, SamplingParams

_COLDEST = 1e-5  # below this temperature, dividing by it could overflow


def sample(
    logits: Tensor, samples: Sequence[TokenRequest], eos: Collection[int]
) -> list[SampledToken]:
    """Pick one token for each row of `logits`."""
    scores = logits.to(torch.float32, copy=True)
    _bias(scores, [s.params for s in samples])
    _penalize(scores, samples)
    _forbid_early_stops(scores, samples, eos)
    _constrain(scores, samples)
    picks = scores.argmax(-1)
    if hot := [i for i, s in enumerate(samples) if s.params.temperature >= _COLDEST]:
        kept = _truncate(scores[hot], [samples[i].params for i in hot])
        picks[hot] = (kept + _gumbel(kept, [samples[i] for i in hot])).argmax(-1)
    return _report(logits, picks, [s.params.logprobs for s in samples])


def score(logits: Tensor, wanted: Score) -> list[SampledToken]:
    """How likely each target was, by its row of `logits`."""
    targets = torch.tensor(wanted.targets, device=logits.device)
    ranks = (logits > logits.gather(1, targets[:, None])).count_nonzero(-1) + 1
    scored = _report(logits, targets, [wanted.alternatives] * len(targets))
    return [replace(token, rank=rank) for token, rank in zip(scored, ranks.tolist(), strict=True)]


def _bias(scores: Tensor, params: Sequence[SamplingParams]) -> None:
    if biases := [bias for p in params for bias in p.logit_bias.values()]:
        scores[_cells(scores, [p.logit_bias for p in params])] += scores.new_tensor(biases)


def _penalize(scores: Tensor, samples: Sequence[TokenRequest]) -> None:
    repetition = [s.params.repetition_penalty for s in samples]
    if any(penalty != 1 for penalty in repetition):
        seen = _cells(
            scores, [s.tokens if s.params.repetition_penalty != 1 else () for s in samples]
        )
        penalty, score = scores.new_tensor(repetition)[seen[0]], scores[seen]
        scores[seen] = torch.where(score > 0, score / penalty, score * penalty)
    weights = [(s.params.presence_penalty, s.params.frequency_penalty) for s in samples]
    if any(map(any, weights)):
        produced = _cells(scores, [s.tokens[s.num_prompt_tokens :] for s in samples])
        counts = torch.zeros_like(scores).index_put_(produced, scores.new_ones(()), accumulate=True)
        presence, frequency = scores.new_tensor(weights).split(1, dim=1)
        scores -= presence * counts.sign() + frequency * counts


def _forbid_early_stops(
    scores: Tensor, samples: Sequence[TokenRequest], eos: Collection[int]
) -> None:
    stops = [
        [*eos, *s.params.stop_token_ids]
        if len(s.tokens) - s.num_prompt_tokens < s.params.min_tokens
        else []
        for s in samples
    ]
    if any(stops):
        # Finite, so that a grammar which allows nothing else can still end.
        scores[_cells(scores, stops)] = torch.finfo(scores.dtype).min


def _constrain(scores: Tensor, samples: Sequence[TokenRequest]) -> None:
    masks = {
        row: np.frombuffer(s.constraint.allowed(s.tokens, s.num_prompt_tokens), np.uint8)
        for row, s in enumerate(samples)
        if s.constraint
    }
    if masks:
        bits = np.stack(list(masks.values()))
        allowed = np.unpackbits(bits, axis=1, count=scores.shape[1], bitorder="little")
        rows, kept = list(masks), torch.from_numpy(allowed.view(bool)).to(scores.device)
        scores[rows] = scores[rows].where(kept, -torch.inf)


def _truncate(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Apply the temperature, then drop the tokens outside `min_p`, `top_k` and `top_p`, in turn."""
    settings = scores.new_tensor([(p.temperature, p.min_p, p.top_p) for p in params])
    temperature, min_p, top_p = settings.split(1, dim=1)
    scores = (scores - scores.amax(-1, keepdim=True)) / temperature
    scores.masked_fill_(scores < min_p.log(), -torch.inf)
    if all(p.top_k <= 0 and p.top_p >= 1 for p in params):
        return scores
    size = scores.shape[1]
    top_k = scores.new_tensor([[p.top_k if 0 < p.top_k < size else size] for p in params])
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    ranked.masked_fill_(torch.arange(size, device=scores.device) >= top_k, -torch.inf)
    covered = ranked.softmax(-1).cumsum(-1)[:, :-1]
    # Rounding can take the sum to 1 early, which must not cut a row that asked for no cut.
    ranked[:, 1:].masked_fill_((covered >= top_p) & (top_p < 1), -torch.inf)
    return scores.scatter_(1, order, ranked)


def _gumbel(like: Tensor, samples: Sequence[TokenRequest]) -> Tensor:
    seeds = [random.getrandbits(64) if s.params.seed is None else s.params.seed for s in samples]
    key = _mix(torch.tensor([_signed(seed) for seed in seeds]))
    key = _mix(key + torch.tensor([len(s.tokens) for s in samples])).to(like.device)
    bits = _mix(key[:, None] + torch.arange(like.shape[1], device=like.device))
    uniform = (_shift(bits, 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().log_().neg_().float()


def _mix(counter: Tensor) -> Tensor:
    """SplitMix64's output for a counter. torch cannot shift uint64, but int64 wraps alike."""
    x = counter * _signed(0x9E3779B97F4A7C15)
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _report(logits: Tensor, picks: Tensor, wanted: Sequence[int | None]) -> list[SampledToken]:
    if all(count is None for count in wanted):
        return [SampledToken(token) for token in picks.tolist()]
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, picks[:, None])[:, 0]
    top = logprobs.topk(min(max(count or 0 for count in wanted), logits.shape[1]))
    return [
        SampledToken(token)
        if count is None
        else SampledToken(token, logprob, tuple(zip(ids[:count], values[:count], strict=True)))
        for count, token, logprob, ids, values in zip(
            wanted,
            picks.tolist(),
            own.tolist(),
            top.indices.tolist(),
            top.values.tolist(),
            strict=True,
        )
    ]


def _cells(scores: Tensor, tokens: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
    """An index into `scores` of the given tokens of each row."""
    rows = np.repeat(np.arange(len(tokens)), [len(row) for row in tokens])
    columns = np.fromiter(itertools.chain.from_iterable(tokens), np.int64, len(rows))
    return torch.from_numpy(rows).to(scores.device), torch.from_numpy(columns).to(scores.device)
