"""The requests to plan for: those of a trace, or ones that are drawn to fit a description."""

import itertools
import math
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import blocks_for
from kvrelay.loadgen.request import TimeUnit, TraceRequest
from kvrelay.loadgen.traces import load_trace

T = TypeVar("T", int, float)

_REQUESTS = 1000
_MOST_TOKENS = 1 << 30  # of all prompts, at four bytes each
_SPREAD = 0.5  # of the lengths' logarithms: nine in ten lie within 0.4 to 2 times the mean
_SMALLEST_BLOCK = 16
_BLOCKS_PER_PROMPT = 8  # more would round memory less, and take longer to simulate


class Arrival(NamedTuple):
    seconds: float  # after the first
    tokens: Sequence[int]
    prompt: Prompt  # it remembers its hashes from one simulation to the next
    output_tokens: int


class TrafficSample:
    def __init__(self, requests: Sequence[TraceRequest]) -> None:
        """They are in order of arrival, and not all at one time."""
        self.requests = requests
        start = requests[0].timestamp
        self.rate = 1000 * (len(requests) - 1) / (requests[-1].timestamp - start)
        self.mean_input = statistics.fmean(request.input_length for request in requests)
        self.mean_output = statistics.fmean(request.output_length for request in requests)
        self.block_tokens = _block_for(self.mean_input)
        own_ids = itertools.count(1 + max(max(r.hash_ids, default=0) for r in requests))
        self.arrivals = []
        for request in requests:
            # Tokens that the trace has no id for are shared with no other prompt.
            unnamed = blocks_for(request.input_length, request.block_tokens) - len(request.hash_ids)
            ids = [*request.hash_ids, *itertools.islice(own_ids, max(0, unnamed))]
            tokens = request._replace(hash_ids=ids).tokens()
            seconds = (request.timestamp - start) / 1000
            self.arrivals.append(Arrival(seconds, tokens, Prompt(tokens), request.output_length))

    def input_quantile(self, share: float) -> int:
        return quantile([request.input_length for request in self.requests], share)


def from_trace(
    name: str, count: int | None, block_tokens: int | None, time_unit: TimeUnit | None
) -> TrafficSample:
    limit = count or _REQUESTS
    requests = load_trace(name, block_tokens=block_tokens, time_unit=time_unit, limit=limit)
    if not any(request.output_length for request in requests):
        raise ConfigError(f"{name} does not say how long the replies are")
    return TrafficSample([r._replace(output_length=r.output_length or 1) for r in requests])


def from_description(
    rate: float,
    input_tokens: int,
    output_tokens: int,
    prefix_tokens: int,
    count: int | None,
    request_seconds: float,
) -> TrafficSample:
    """Poisson arrivals with log-normal lengths of those means. All share their first tokens."""
    if prefix_tokens >= input_tokens:
        raise ConfigError("--prefix-tokens must be fewer than --input-tokens, which counts them")
    # A queue takes many requests' lifetimes to build up.
    count = count or min(max(_REQUESTS, round(10 * rate * request_seconds)), 10 * _REQUESTS)
    if count * input_tokens > _MOST_TOKENS:
        raise ConfigError(f"{count:,} such prompts are too many to simulate: lower --max-requests")
    rng, block = random.Random(0), _block_for(input_tokens)
    prefix = list(range(prefix_tokens // block))
    times = list(itertools.accumulate(rng.expovariate(1) for _ in range(count)))
    scale = 1000 * (count - 1) / rate / (times[-1] - times[0])

    requests = []
    for time in times:
        prompt = prefix_tokens + drawn_length(input_tokens - prefix_tokens, rng)
        output = drawn_length(output_tokens, rng)
        requests.append(TraceRequest(time * scale, prompt, prefix, block, output))
    return TrafficSample(requests)


def drawn_length(mean: int, rng: random.Random) -> int:
    drawn = rng.lognormvariate(math.log(mean) - _SPREAD**2 / 2, _SPREAD)
    return max(1, min(round(drawn), 3 * mean))


def quantile(values: Sequence[T], share: float) -> T:
    """The least value that `share` of them do not exceed."""
    return sorted(values)[max(0, math.ceil(round(share * len(values), 6)) - 1)]


def _block_for(mean_input: float) -> int:
    return max(_SMALLEST_BLOCK, 1 << int(mean_input / _BLOCKS_PER_PROMPT).bit_length() >> 1)
