"""A filter narrows the workers that are scored. It keeps their order, and at least one of them."""

import heapq
from collections.abc import Sequence
from typing import Protocol, TypeVar

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.query import Query

C = TypeVar("C", bound=Candidate)

_LEAST_LOADED = 16


class Filter(Protocol):
    def __call__(self, workers: Sequence[C], query: Query) -> Sequence[C]: ...


def next_in_turn(workers: Sequence[C], query: Query) -> Sequence[C]:
    return workers[:1]


def contenders(workers: Sequence[C], query: Query) -> Sequence[C]:
    """In a large fleet, the least loaded and any that has more of the prompt than one of those."""
    if len(workers) <= 2 * _LEAST_LOADED:
        return workers
    idlest = set(heapq.nsmallest(_LEAST_LOADED, workers, key=lambda w: w.tokens + w.foreign.tokens))
    least = min(query.sources(worker).cached for worker in idlest)
    return [w for w in workers if w in idlest or w.may_have_more(query.lookup, least)]
