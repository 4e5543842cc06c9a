"""A filter narrows the workers that are scored. It keeps their order, and at least one of them."""

from collections.abc import Sequence
from typing import Protocol

from kvrelay.coordinator.routing.candidate import C
from kvrelay.coordinator.routing.query import Query

_LEAST_LOADED = 16


class Filter(Protocol):
    def __call__(self, workers: Sequence[C], query: Query) -> Sequence[C]: ...


def contenders(workers: Sequence[C], query: Query) -> Sequence[C]:
    """In a large fleet, the least loaded and any that has more of the prompt than all of those.

    Each of the rest has no more of the prompt than some worker that is no busier.
    """
    if len(workers) <= 2 * _LEAST_LOADED:
        return workers
    idlest = set(sorted(workers, key=lambda w: w.tokens + w.foreign.tokens)[:_LEAST_LOADED])
    most = max(query.sources(worker).cached for worker in idlest)
    kept = idlest.union(query.may_have_more(workers, most))
    return [worker for worker in workers if worker in kept]
