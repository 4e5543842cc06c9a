"""What a router knows of one worker: its cache, its load, its pace and its links."""

from bisect import bisect_left
from collections import Counter, deque
from typing import TypeVar

from kvrelay.coordinator.routing.flexible.workload import Workload
from kvrelay.coordinator.routing.index.blocks import BlockIndex, Lookup
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.links import PullCosts
from kvrelay.core.config import ROLES, Role
from kvrelay.core.events import Load

MEMORY = 10  # running averages look back about so many requests for each worker
EVENT_GRACE_SECONDS = 1.0  # how long a finished leg's blocks are trusted to be there


class Candidate:
    """What a router knows of one worker."""

    def __init__(self, url: str, directory: Directory | None = None) -> None:
        """Workers that share a `directory` are looked up at once."""
        self.url = url
        self.index = BlockIndex(directory or Directory())
        self.roles: tuple[Role, ...] = ROLES  # those that it may be given
        self.workload = Workload()  # its prefills and streams count only under flexible roles
        self.requests = self.tokens = 0  # of this router's legs that are under way
        self.foreign = Load()  # of other routers' legs
        self._work: dict[object, int] = {}  # by leg, oldest first
        self._oldest_since = 0.0
        self._recent_tokens = self._recent_seconds = 0.0
        self.expected: Counter[int] = Counter()  # blocks that routed prompts will leave there
        self._expiring: deque[tuple[float, list[int]]] = deque()
        self._expected_of = 0  # the index's generation
        self.pull_costs = PullCosts()

    def report(self, load: Load) -> None:
        """Take the worker's word for its load. What is more than ours is other routers' doing."""
        others = max(0, load.requests - self.requests)
        self.foreign = Load(others, others and load.tokens * others // load.requests)

    def can_pull_from(self, lender: "Candidate") -> bool:
        return True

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

    @property
    def pace(self) -> float:
        """The tokens a second of its recent legs, or 0 before the first."""
        return self._recent_seconds and self._recent_tokens / self._recent_seconds

    def prefill_left(self, now: float) -> float:
        """Tokens yet to compute, if the oldest leg has gone at the pace of those before it."""
        if not self._work:
            return 0
        done = (now - self._oldest_since) * self.pace
        return self.tokens - min(done, next(iter(self._work.values())))

    def queue(self, now: float) -> float:
        """The tokens that a new prompt would wait for, other routers' included."""
        return self.prefill_left(now) + self.foreign.tokens

    def wait(self, now: float) -> float:
        """The seconds that a new prompt would wait, under fixed or flexible roles."""
        workload = self.workload
        return max(self.queue(now) * workload.costs.per_prompt_token, workload.backlog(now))

    def begin(self, leg: object, work: int, keys: list[int], now: float) -> None:
        if not self._work:
            self._oldest_since = now
        self._work[leg] = work
        self.requests += 1
        self.tokens += work
        if keys:
            self._expire(now)
            self.expected.update(keys)

    def note_wait(self, leg: object, until: float) -> None:
        """The leg computed nothing before then. A slow pull must not pass for a slow prefill."""
        if next(iter(self._work), None) is leg:
            self._oldest_since = max(self._oldest_since, until)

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
