"""Applies a policy, and keeps account of each leg that it has routed until the leg is over."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from kvrelay.coordinator.routing.candidate import C, Candidate
from kvrelay.coordinator.routing.policies import POLICIES, Policy
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.query import PlannedPull, Query
from kvrelay.coordinator.routing.traffic import Traffic
from kvrelay.core.config import Role

_FAILED_PULL_PRICE = 2  # its tokens were computed after all, and after a wait


@dataclass(eq=False, slots=True)
class RoutedLeg(Generic[C]):
    """One leg's weight on a worker, from when it is picked until it is finished."""

    candidate: C
    cached_tokens: int
    keys: list[int] = field(repr=False)
    pull: PlannedPull | None = None  # what the worker should pull before it computes

    def finish(self, now: float, ok: bool = True) -> None:
        """Repeatable."""
        self.candidate.end(self, self.keys, now, ok)

    def note_prefilled(self, now: float) -> None:
        """The worker of a whole request has given its first token."""

    def note_pull(self, tokens: int, copying: float, delay: float, now: float) -> None:
        """Learn the link's costs from a pull that held its request up for these seconds."""
        assert self.pull
        self.candidate.pull_costs.note_copy(self.pull.lender, tokens, copying, now)
        if self.pull.is_alone:  # else it may have waited for the steps of other prompts
            self.candidate.pull_costs.note_delay(self.pull.lender, delay, now)

    def note_failed_pull(self, now: float) -> None:
        assert self.pull
        seconds = _FAILED_PULL_PRICE * self.pull.computing
        self.candidate.pull_costs.note_copy(self.pull.lender, self.pull.tokens, seconds, now)


class Router:
    def __init__(self, policy: str | Policy, role: Role) -> None:
        """`policy` is a `router.type`, or one of your own."""
        self._policy = POLICIES[role][policy] if isinstance(policy, str) else policy
        self.policy, self._prefills = self._policy.name, role == "ctx"
        self._turn = -1
        self._traffic = Traffic()

    def pick(
        self, candidates: Sequence[C], prompt: Prompt, now: float, lenders: Sequence[Candidate] = ()
    ) -> RoutedLeg[C]:
        """`lenders` are the workers that the chosen one may pull a prefix from."""
        self._turn += 1
        first = self._turn % len(candidates)
        if not (prompt.length or self._policy.weights or self._policy.filters):  # nothing to weigh
            route = RoutedLeg(candidates[first], 0, [])
            route.candidate.begin(route, 0, [], now)
            return route
        in_turn = [*candidates[first:], *candidates[:first]]  # so that ties take turns
        query = Query(prompt, now, self._traffic, lenders)
        best = self._policy.choose(in_turn, query)
        keys = prompt.keys(best.index.tokens_per_block)
        route, work = RoutedLeg(best, 0, keys), prompt.length
        if keys:  # else there is nothing to find or to pull
            sources = query.sources(best)
            route.cached_tokens, route.pull = sources.cached, sources.pull
            if self._prefills:
                work = sources.computed
                self._traffic.add(keys, in_turn, now)
        best.begin(route, work, keys, now)
        return route
