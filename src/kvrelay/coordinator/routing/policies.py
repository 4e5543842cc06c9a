"""Each `router.type`, as filters and weighted scorers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.coordinator.routing import filters, scorers
from kvrelay.coordinator.routing.candidate import C
from kvrelay.coordinator.routing.filters import Filter
from kvrelay.coordinator.routing.query import Query
from kvrelay.coordinator.routing.scorers import Scorer
from kvrelay.core.config import Role

# A token that misses costs more than its own time, since its second copy evicts something else.
MISS_COST = 1.5


@dataclass(frozen=True)
class Policy:
    """Of the workers that pass the filters, it takes the first with the least weighted sum."""

    name: str
    filters: Sequence[Filter] = ()
    weights: Mapping[Scorer, float] = field(default_factory=dict)

    def choose(self, workers: Sequence[C], query: Query) -> C:
        for narrow in self.filters:
            workers = narrow(workers, query)
        if len(workers) == 1 or not self.weights:
            return workers[0]
        query.rivals = workers
        return min(workers, key=lambda worker: self.cost(worker, query))

    def cost(self, worker: C, query: Query) -> float:
        cost = 0.0
        for scorer, weight in self.weights.items():
            cost += weight * scorer(worker, query)
        return cost


_EITHER_ROLE = [
    Policy("round_robin"),
    Policy("load_balancing", weights={scorers.open_requests: 1}),
]
_CTX_BY_CACHE = Policy(
    "kv_cache_aware",
    [filters.contenders],
    {
        scorers.prefill_queue: 1,
        scorers.crowding: 1,
        scorers.computing: MISS_COST,
        scorers.pulling: 1,
    },
)
# On gen a miss is only copied, which holds up nobody.
_GEN_BY_CACHE = Policy(
    "kv_cache_aware",
    [filters.contenders],
    {scorers.open_tokens: 1, scorers.missing_tokens: MISS_COST},
)

POLICIES: dict[Role, dict[str, Policy]] = {
    "ctx": {policy.name: policy for policy in (*_EITHER_ROLE, _CTX_BY_CACHE)},
    "gen": {policy.name: policy for policy in (*_EITHER_ROLE, _GEN_BY_CACHE)},
}
