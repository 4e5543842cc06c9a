"""Other routers' formulas at their default weights, given the same index as ours."""

from kvrelay.coordinator.routing import scorers
from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.policies import Policy
from kvrelay.coordinator.routing.query import Query
from kvrelay.coordinator.routing.router import Router


def _cached_tokens(worker: Candidate, query: Query) -> float:
    return query.sources(worker).cached


def routers(trtllm_block_tokens: int) -> dict[str, Router]:
    """New ones, by name. The peers' formulas do not know of pulls, and choose as if without."""
    policies: list[str | Policy] = [
        "round_robin",
        "load_balancing",
        # TensorRT-LLM's `kv_cache_aware`: matched blocks, less a quarter for each active request.
        Policy(
            "trtllm",
            weights={_cached_tokens: -1 / trtllm_block_tokens, scorers.open_requests: 0.25},
        ),
        # Dynamo's, for a worker that decodes nothing: its prefill load if it took the prompt.
        Policy("dynamo", weights={scorers.open_tokens: 1, scorers.missing_tokens: 1}),
        "kv_cache_aware",
    ]
    return {router.policy: router for router in (Router(policy, "ctx") for policy in policies)}
