"""Picks the worker for a leg. It is synchronous, and takes the time as an argument."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from kvrelay.coordinator.index import BlockIndex, Directory, Lookup
from kvrelay.core.config import Role
from kvrelay.core.events import Load
from kvrelay.core.hashing import block_keys

__all__ = ["Candidate", "Prompt", "Route", "Router"]

Policy = Literal["round_robin", "load_balancing", "kv_cache_aware"]

# A token that misses costs more than its own time, since its second copy evicts something else.
MISS_COST = 1.5
# Work on a ctx that is busy a share p of the time delays 1 / (1 - p) requests in all. So a busy
# cluster keeps prefixes where they are, and an idle worker is soon given a copy. This bounds p.
MAX_UTILISATION = 0.8
UTILISATION_SAMPLE = 16  # workers a request, in turn
HOST_HIT_COST = 0.25  # of a miss
MEMORY = 10  # running averages look back about so many requests for each worker
EVENT_GRACE_SECONDS = 1.0  # how long a finished leg's blocks are trusted to be there


class Prompt:
    """The tokens and salt that a worker will see."""

    def __init__(self, tokens: Sequence[int], salt: str | None = None) -> None:
        self.length = len(tokens)
        self._tokens, self._salt = tokens, salt
        self._keys: dict[int, list[int]] = {0: []}  # by block size, which is 0 if degraded

    @classmethod
    def of_length(cls, length: int) -> "Prompt":
        """A prompt that was not tokenized, and so overlaps with nothing."""
        prompt = cls(())
        prompt.length = length
        return prompt

    def prepare(self, candidates: Iterable["Candidate"]) -> None:
        """Do the hashing now, on any thread, so that `Router.pick` need not."""
        for size in {candidate.index.tokens_per_block for candidate in list(candidates)}:
            self.keys(size)

    def keys(self, tokens_per_block: int) -> list[int]:
        if tokens_per_block not in self._keys:
            self._keys[tokens_per_block] = block_keys(self._tokens, self._salt, tokens_per_block)
        return self._keys[tokens_per_block]


class Candidate:
    """What a router knows of one worker."""

    def __init__(self, url: str, directory: Directory | None = None) -> None:
        """Workers that share a `directory` are looked up at once."""
        self.url = url
        self.index = BlockIndex(directory or Directory())
        self.requests = self.tokens = 0  # of this router's legs that are under way
        self.foreign = Load()  # of other routers' legs
        self.utilisation = 0.0
        self._work: dict[object, int] = {}  # by leg, oldest first
        self._oldest_since = 0.0
        self._recent_tokens = self._recent_seconds = 0.0
        self.expected: Counter[int] = Counter()  # blocks that routed prompts will leave there
        self._expiring: deque[tuple[float, list[int]]] = deque()
        self._expected_of = 0  # the index's generation

    def report(self, load: Load) -> None:
        """Take the worker's word for its load. What is more than ours is other routers' doing."""
        others = max(0, load.requests - self.requests)
        self.foreign = Load(others, others and load.tokens * others // load.requests)

    def hit(self, lookup: Lookup, now: float) -> tuple[int, int]:
        """The prompt's tokens that the worker should have by its turn, and those on its host."""
        size = self.index.tokens_per_block
        blocks, on_host = self.index.overlap(lookup)
        if self.expected:
            keys = lookup.keys_for(size)
            if blocks < len(keys) and keys[blocks] in self.expected:
                self._expire(now)
                blocks = bisect_left(keys, True, lo=blocks, key=lambda k: k not in self.expected)
        return blocks * size, on_host * size

    def prefill_left(self, now: float) -> float:
        """Tokens yet to compute, if the oldest leg has gone at the pace of those before it."""
        if not self._work or not self._recent_seconds:
            return self.tokens
        done = (now - self._oldest_since) * self._recent_tokens / self._recent_seconds
        return self.tokens - min(done, next(iter(self._work.values())))

    def begin(self, leg: object, work: int, keys: list[int], now: float) -> None:
        if not self._work:
            self._oldest_since = now
        self._work[leg] = work
        self.requests += 1
        self.tokens += work
        if keys:
            self._expire(now)
            self.expected.update(keys)

    def end(self, leg: object, keys: list[int], now: float, ok: bool) -> None:
        if (work := self._work.pop(leg, None)) is None:
            return
        self.requests -= 1
        self.tokens -= work
        if not ok:
            self._forget(keys)
            return
        self._recent_tokens += work - self._recent_tokens / MEMORY
        self._recent_seconds += now - self._oldest_since - self._recent_seconds / MEMORY
        self._oldest_since = now
        if keys:
            self._expiring.append((now + EVENT_GRACE_SECONDS, keys))

    def _expire(self, now: float) -> None:
        # After a restart or a reset, finished legs say nothing about the cache.
        reset, self._expected_of = self._expected_of != self.index.generation, self.index.generation
        while self._expiring and (reset or self._expiring[0][0] <= now):
            self._forget(self._expiring.popleft()[1])

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            if (count := self.expected.pop(key)) > 1:
                self.expected[key] = count - 1


C = TypeVar("C", bound=Candidate)


@dataclass(eq=False, slots=True)
class Route(Generic[C]):
    """One leg's weight on a worker, from when it is picked until it is finished."""

    candidate: C
    cached_tokens: int
    keys: list[int] = field(repr=False)

    def finish(self, now: float, ok: bool = True) -> None:
        """Repeatable."""
        self.candidate.end(self, self.keys, now, ok)


class Router:
    def __init__(self, policy: Policy, role: Role) -> None:
        self.policy, self._prefills = policy, role == "ctx"
        self._turn = -1

    def pick(self, candidates: Sequence[C], prompt: Prompt, now: float) -> Route[C]:
        self._turn += 1
        first, lookup = self._turn % len(candidates), Lookup(prompt.keys)
        if self.policy == "round_robin":
            best = candidates[first]
        else:
            rotated = [*candidates[first:], *candidates[:first]]  # so that ties take turns
            best = self.choose(rotated, prompt.length, lookup, now)
        keys = prompt.keys(best.index.tokens_per_block)
        cached = best.hit(lookup, now)[0] if keys else 0
        route = Route(best, cached, keys)
        best.begin(route, prompt.length - cached if self._prefills else prompt.length, keys, now)
        return route

    def choose(self, candidates: list[C], length: int, lookup: Lookup, now: float) -> C:
        if self.policy == "load_balancing":
            return min(candidates, key=lambda c: c.requests + c.foreign.requests)
        _sample_utilisation(candidates[:UTILISATION_SAMPLE])
        # A cost is in tokens: the work that is ahead of the prompt, and the price of what it adds.
        best, least, size = candidates[0], math.inf, 0
        keys: list[int] = []
        for candidate in candidates:
            ahead: float = candidate.tokens
            price, index = MISS_COST, candidate.index
            if self._prefills:  # on gen a miss is only copied, which holds up nobody
                ahead = ahead and candidate.prefill_left(now)
                price /= 1 - MAX_UTILISATION * candidate.utilisation
            ahead += candidate.foreign.tokens
            # Most are ruled out by their load, or by one block that they would need to win.
            needed = length - (least - ahead) / price
            if size != index.tokens_per_block:
                keys = lookup.keys_for(size := index.tokens_per_block)
            if needed >= len(keys) * size:
                continue
            if needed >= 0 and not index.window:
                key = keys[int(needed) // size]
                if key not in index.keys and key not in candidate.expected:
                    continue
            hit, on_host = candidate.hit(lookup, now)
            if (cost := ahead + price * (length - hit + HOST_HIT_COST * on_host)) < least:
                best, least = candidate, cost
        return best


def _sample_utilisation(candidates: Sequence[Candidate]) -> None:
    """Count how often arrivals find each worker busy, which needs no clock and no rate."""
    step = 1 / (MEMORY * len(candidates))
    for candidate in candidates:
        busy = candidate.requests + candidate.foreign.requests > 0
        candidate.utilisation += step * (busy - candidate.utilisation)
