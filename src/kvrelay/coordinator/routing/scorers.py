"""A scorer gives one part of what a prompt would cost on a worker. All but one count in tokens."""

from collections.abc import Callable

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.query import Query

Scorer = Callable[[Candidate, Query], float]

HOST_HIT_COST = 0.25  # of a miss
# Work on a ctx that is busy a share p of the time delays 1 / (1 - p) requests in all. So a busy
# cluster avoids computing a prefix twice, and an idle worker is soon given a copy. This bounds p.
MAX_UTILISATION = 0.8
# A copy of a hot prefix serves many more requests, so the one that makes it bears only a share.
HOT_SHARE = 1 / 16


def open_requests(worker: Candidate, query: Query) -> float:
    return worker.requests + worker.foreign.requests


def open_tokens(worker: Candidate, query: Query) -> float:
    """Of the legs under way, however far each has come."""
    return worker.tokens + worker.foreign.tokens


def prefill_queue(worker: Candidate, query: Query) -> float:
    """What the worker has yet to compute before the prompt's turn."""
    return worker.prefill_left(query.now) + worker.foreign.tokens


def missing_tokens(worker: Candidate, query: Query) -> float:
    """What the worker's own cache lacks."""
    sources = query.sources(worker)
    return query.length - sources.cached + HOST_HIT_COST * sources.on_host


def computing(worker: Candidate, query: Query) -> float:
    """What is left to compute after any pull, and the delay to the requests behind it."""
    sources = query.sources(worker)
    hot = max(0, query.hot_tokens(worker) - sources.cached - sources.pulled)
    tokens = sources.computed - (1 - HOT_SHARE) * hot + HOST_HIT_COST * sources.on_host
    return tokens / (1 - MAX_UTILISATION * worker.utilisation)


def pulling(worker: Candidate, query: Query) -> float:
    """The time of the pull, at its link's measured rate."""
    pull = query.sources(worker).pull
    return pull.price * copying(worker, query) if pull else 0


def copying(worker: Candidate, query: Query) -> float:
    """A pull makes a second copy of its blocks, which evicts others."""
    sources = query.sources(worker)
    hot = min(sources.pulled, max(0, query.hot_tokens(worker) - sources.cached))
    return sources.pulled - (1 - HOT_SHARE) * hot
