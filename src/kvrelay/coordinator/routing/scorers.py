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
# In a burst, so many prompts are taken to follow into the shortest queue, and into the second.
FOLLOWERS = 1.5, 0.3


def open_requests(worker: Candidate, query: Query) -> float:
    return worker.requests + worker.foreign.requests


def open_tokens(worker: Candidate, query: Query) -> float:
    """Of the legs under way, however far each has come."""
    return worker.tokens + worker.foreign.tokens


def prefill_queue(worker: Candidate, query: Query) -> float:
    """What the worker has yet to compute before the prompt's turn."""
    return worker.queue(query.now)


def crowding(worker: Candidate, query: Query) -> float:
    """How much longer the rest of a burst would wait, since it will join the shortest queues.

    So a long prompt leaves the last free worker to short ones, if another is nearly free.
    """
    before, own = query.shortest_queues, worker.queue(query.now)
    if own not in before:
        return 0
    after = before.copy()
    after[after.index(own)] += query.sources(worker).computed
    after.sort()
    delay = sum(n * (new - old) for n, new, old in zip(FOLLOWERS, after, before, strict=False))
    return query.traffic.burstiness * delay


def missing_tokens(worker: Candidate, query: Query) -> float:
    """What the worker's own cache lacks."""
    sources = query.sources(worker)
    return query.length - sources.cached + HOST_HIT_COST * sources.on_host


def computing(worker: Candidate, query: Query) -> float:
    """What is left to compute after any pull, and the delay to the requests behind it."""
    sources = query.sources(worker)
    hot = max(0, query.hot_tokens(worker) - sources.pulled)
    tokens = sources.computed - (1 - HOT_SHARE) * hot + HOST_HIT_COST * sources.on_host
    return tokens / (1 - MAX_UTILISATION * query.traffic.utilisation)


def pulling(worker: Candidate, query: Query) -> float:
    """The time of the pull, at its link's measured rate."""
    sources = query.sources(worker)
    if not sources.pull:
        return 0
    hot = min(sources.pulled, query.hot_tokens(worker))
    return sources.pull.price * (sources.pulled - (1 - HOT_SHARE) * hot)
