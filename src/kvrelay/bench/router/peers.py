"""Other routers' formulas at their default weights, given the same index as ours."""

from kvrelay.coordinator.index import Lookup
from kvrelay.coordinator.routing import C, Router


class TrtllmRouter(Router):
    """TensorRT-LLM's `kv_cache_aware`: matched blocks, less a quarter for each active request."""

    def __init__(self, block_tokens: int) -> None:
        super().__init__("kv_cache_aware", "ctx")
        self._block_tokens = block_tokens

    def choose(self, candidates: list[C], length: int, lookup: Lookup, now: float) -> C:
        block = self._block_tokens
        return max(candidates, key=lambda c: c.hit(lookup, now)[0] / block - 0.25 * c.requests)


class DynamoRouter(Router):
    """Dynamo's, for a worker that decodes nothing: its prefill load if it took the prompt."""

    def choose(self, candidates: list[C], length: int, lookup: Lookup, now: float) -> C:
        return min(candidates, key=lambda c: c.tokens + length - c.hit(lookup, now)[0])


def routers(trtllm_block_tokens: int) -> dict[str, Router]:
    return {
        "round_robin": Router("round_robin", "ctx"),
        "load_balancing": Router("load_balancing", "ctx"),
        "trtllm": TrtllmRouter(trtllm_block_tokens),
        "dynamo": DynamoRouter("kv_cache_aware", "ctx"),
        "kv_cache_aware": Router("kv_cache_aware", "ctx"),
    }
