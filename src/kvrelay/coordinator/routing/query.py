"""One prompt against the workers as they are now: where each would get the prompt's KV from."""

import heapq
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kvrelay.coordinator.routing.candidate import C, Candidate
from kvrelay.coordinator.routing.index.blocks import Lookup
from kvrelay.coordinator.routing.links import ASSUMED_PRICE
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.traffic import Traffic

_LENDERS_COMPARED = 4  # those with the longest prefixes


class PlannedPull(NamedTuple):
    """A worker's pull of the blocks that it lacks of a prefix, from a lender that has them."""

    lender: Candidate
    stop: int  # the prefix's length
    tokens: int  # of those, the ones that would move
    seconds: float  # by which it would hold the request up
    computing: float  # the seconds that those tokens would take instead
    is_alone: bool  # the borrower has no other request

    @property
    def price(self) -> float:
        """Of pulling a token, as a share of computing it."""
        return self.seconds / self.computing


class Sources(NamedTuple):
    """A prompt's tokens on one worker. `cached`, `pulled` and `computed` add up to its length."""

    cached: int
    on_host: int  # of those that are cached
    pulled: int
    computed: int
    pull: PlannedPull | None


class Query:
    """What filters and scorers are asked about. It works each answer out once."""

    def __init__(
        self,
        prompt: Prompt,
        now: float,
        traffic: Traffic,
        lenders: Sequence[Candidate] = (),
    ) -> None:
        self.length, self.now = prompt.length, now
        self.lookup = Lookup(prompt.keys)
        self.traffic, self._lenders = traffic, lenders
        self.rivals: Sequence[Candidate] = ()  # the workers that have passed the filters
        self._hot: dict[int, int] = {}  # the hot prefix's length, by block size
        self._longest: list[tuple[int, Candidate]] = []
        self._searched_from = prompt.length
        self._sources: dict[Candidate, Sources] = {}

    def sources(self, worker: Candidate) -> Sources:
        if worker not in self._sources:
            cached, on_host = worker.hit(self.lookup, self.now)
            pull = self._best_pull(worker) if self._lenders else None
            pulled = max(0, pull.stop - cached) if pull else 0
            computed = self.length - cached - pulled
            self._sources[worker] = Sources(cached, on_host, pulled, computed, pull)
        return self._sources[worker]

    @cached_property
    def shortest_queues(self) -> list[float]:
        """The three shortest, in order."""
        return heapq.nsmallest(3, (worker.queue(self.now) for worker in self.rivals))

    def may_have_more(self, workers: Sequence[C], tokens: int) -> list[C]:
        """All but those that surely have no more of the prompt. Far quicker than `sources`."""
        found, size, key = [], 0, None
        for worker in workers:
            index = worker.index
            if index.tokens_per_block != size:
                keys = self.lookup.keys_for(size := index.tokens_per_block)
                key = keys[tokens // size] if tokens < len(keys) * size else None
            if key is not None and (key in index.keys or key in worker.expected or index.window):
                found.append(worker)
        return found

    def hot_tokens(self, worker: Candidate) -> int:
        """How much of the prompt's hot prefix the worker lacks."""
        if (size := worker.index.tokens_per_block) not in self._hot:
            self._hot[size] = size * self.traffic.hot_blocks(self.lookup.keys_for(size))
        return max(0, self._hot[size] - self.sources(worker).cached)

    def _best_pull(self, borrower: Candidate) -> PlannedPull | None:
        """The one that saves the most time, if any does.

        Blocks that the borrower only expects are pulled all the same: the request that is to
        bring them may be waiting for its own pull, and this one would overtake it.
        """
        if not (size := borrower.index.tokens_per_block):
            return None
        held, best, most = self._held(borrower), None, 0.0
        for length, lender in self._holders_beyond(held):
            stop = min(length, self.length - 1) // size * size  # the last token is computed
            if stop > held:
                pull = self._plan_pull(borrower, lender, held, stop)
                if (saved := pull.computing - pull.seconds) > most and borrower.can_pull_from(
                    lender
                ):
                    best, most = pull, saved
        return best

    def _plan_pull(
        self, borrower: Candidate, lender: Candidate, start: int, stop: int
    ) -> PlannedPull:
        """A delay is no loss for as long as the borrower has other prompts to compute."""
        costs, tokens, wait = borrower.pull_costs, stop - start, borrower.wait(self.now)
        computing = borrower.workload.prefill_seconds(start, stop)
        if costs.are_ignored:
            seconds = ASSUMED_PRICE * computing
        else:
            seconds = tokens * costs.per_token(lender, computing / tokens, self.now)
            seconds += max(0, costs.delay(lender, self.now) - wait)
        is_alone = not (borrower.requests or borrower.foreign.requests)
        return PlannedPull(lender, stop, tokens, seconds, computing, is_alone)

    def _holders_beyond(self, tokens: int) -> list[tuple[int, Candidate]]:
        """The lenders with the longest prefixes, and of equal ones the least busy first."""
        if tokens < self._searched_from:
            self._searched_from = tokens
            found = [(self._held(c), c) for c in self.may_have_more(self._lenders, tokens)]
            self._longest = heapq.nsmallest(
                _LENDERS_COMPARED, found, key=lambda each: (-each[0], each[1].requests)
            )
        return self._longest

    def _held(self, worker: Candidate) -> int:
        return worker.index.overlap(self.lookup)[0] * worker.index.tokens_per_block
