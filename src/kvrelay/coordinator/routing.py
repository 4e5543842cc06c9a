"""Picks the worker for a leg. It is synchronous, and takes the time as an argument."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Generic, Literal, TypeVar

from kvrelay.coordinator.index import BlockIndex, Chain
from kvrelay.core.config import Role
from kvrelay.core.events import Load
from kvrelay.core.hashing import block_keys

__all__ = ["Candidate", "Prompt", "Route", "Router"]

Policy = Literal["round_robin", "load_balancing", "kv_cache_aware"]

# A hit is worth more than the tokens that it saves its own request: those queued behind it wait
# less too, and a second copy of the prefix would evict something else.
HIT_WEIGHT = 4.0
HOST_HIT_WORTH = 0.75
# How long a finished leg's blocks are taken on trust, while their events are on the way.
EVENT_GRACE_SECONDS = 1.0


class Prompt:
    """The tokens and salt that a worker will see."""

    def __init__(self, tokens: Sequence[int], salt: str | None = None) -> None:
        self.length = len(tokens)
        self._tokens, self._salt = tokens, salt
        self._chains = {0: Chain([])}  # by block size, which is 0 until a worker has told it

    @classmethod
    def of_length(cls, length: int) -> "Prompt":
        """A prompt that was not tokenized, and so overlaps with nothing."""
        prompt = cls(())
        prompt.length = length
        return prompt

    def prepare(self, candidates: Iterable["Candidate"]) -> None:
        """Do the hashing now, on any thread, so that `Router.pick` need not."""
        for size in {candidate.index.tokens_per_block for candidate in list(candidates)}:
            self.chain(size)

    def chain(self, tokens_per_block: int) -> Chain:
        if tokens_per_block not in self._chains:
            keys = block_keys(self._tokens, self._salt, tokens_per_block)
            self._chains[tokens_per_block] = Chain(keys)
        return self._chains[tokens_per_block]


class Candidate:
    """What a router knows of one worker."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.index = BlockIndex()
        self.requests = self.tokens = 0  # of this router's legs that are under way
        self._foreign = Load()
        self._expected: Counter[int] = Counter()  # blocks that routed prompts will leave there
        self._expiring: deque[tuple[float, list[int]]] = deque()

    def report(self, load: Load) -> None:
        """Take the worker's word for its load. What is more than ours is other routers' doing."""
        self._foreign = Load(
            max(0, load.requests - self.requests), max(0, load.tokens - self.tokens)
        )

    def hit(self, prompt: Prompt, now: float) -> tuple[int, int]:
        """The prompt's tokens that the worker should have by its turn, and those on its host."""
        if self.index.degraded:
            return 0, 0
        while self._expiring and self._expiring[0][0] <= now:
            self._forget(self._expiring.popleft()[1])
        size = self.index.tokens_per_block
        chain = prompt.chain(size)
        blocks, on_host = self.index.overlap(chain)
        if self._expected and (expected := chain.depth_in(self._expected)) >= blocks:
            blocks, on_host = expected, 0
        return blocks * size, on_host * size

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            if (count := self._expected.pop(key, 0)) > 1:
                self._expected[key] = count - 1


C = TypeVar("C", bound=Candidate)


class Route(Generic[C]):
    """One leg's weight on a worker, from when it is picked until it is finished."""

    def __init__(self, candidate: C, cached_tokens: int, work: int, keys: list[int]) -> None:
        self.candidate, self.cached_tokens = candidate, cached_tokens
        self._work, self._keys, self._finished = work, keys, False
        candidate.requests += 1
        candidate.tokens += work
        candidate._expected.update(keys)

    def finish(self, now: float, ok: bool = True) -> None:
        if self._finished:
            return
        self._finished, candidate = True, self.candidate
        candidate.requests -= 1
        candidate.tokens -= self._work
        if ok and self._keys:
            candidate._expiring.append((now + EVENT_GRACE_SECONDS, self._keys))
        else:
            candidate._forget(self._keys)


class Router:
    def __init__(self, policy: Policy, role: Role) -> None:
        self.policy, self._role = policy, role
        self.needs_tokens = policy == "kv_cache_aware"
        self._turn = -1

    def pick(self, candidates: Sequence[C], prompt: Prompt, now: float) -> Route[C]:
        self._turn += 1
        first = self._turn % len(candidates)
        rotated = [*candidates[first:], *candidates[:first]]  # so that ties take turns
        match self.policy:
            case "round_robin":
                best = rotated[0]
            case "load_balancing":
                best = min(rotated, key=lambda c: c.requests + c._foreign.requests)
            case "kv_cache_aware":
                best = min(rotated, key=lambda c: self._cost(c, prompt, now))
        cached, _ = best.hit(prompt, now)
        work = prompt.length - cached if self._role == "ctx" else prompt.length
        keys = [] if best.index.degraded else prompt.chain(best.index.tokens_per_block).keys
        return Route(best, cached, work, keys)

    def _cost(self, candidate: Candidate, prompt: Prompt, now: float) -> float:
        hit, on_host = candidate.hit(prompt, now)
        queued = candidate.tokens + candidate._foreign.tokens
        return queued - HIT_WEIGHT * (hit - (1 - HOST_HIT_WORTH) * on_host)
