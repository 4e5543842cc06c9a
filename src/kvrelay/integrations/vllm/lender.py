"""Lends a vLLM server's cached prefixes, from its scheduler.

Only a request wakes vLLM's scheduler. So the coordinator sends the prompt as a request that is
never scheduled, reads the loan from the side port, and hangs up. The abort that follows lets the
connector keep blocks until their transfer ends, as it does after a prefill.
"""

from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any

from kvrelay.core.ticket import new_id
from kvrelay.integrations.vllm.orders import Abandon, Blocks, Lend, Offer, Order, Quote
from kvrelay.integrations.vllm.params import Params
from kvrelay.integrations.vllm.prompts import Request, digest_of
from kvrelay.integrations.vllm.settings import Settings


@dataclass
class _Asked:
    num_tokens: int
    deadline: float  # if nobody has hung up by then, vLLM serves the request and so ends it


class Lender:
    def __init__(self, settings: Settings, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager
        self._timeout = settings.config.cache_transceiver_config.timeout
        self._asked: dict[str, _Asked] = {}
        self._lent: dict[str, Any] = {}  # vLLM's blocks, by request
        self._unwritten: deque[tuple[int, Lend]] = deque()  # and the step that each waits for

    def __contains__(self, key: str) -> bool:
        return key in self._asked

    def arrive(self, request: Request, params: Params) -> list[Order]:
        """Offer what is cached now. It holds no block yet, so a lost request can leak none."""
        key, transfer_id = request.request_id, params.transfer_id() or new_id()
        _, num_tokens, *_ = self._manager.get_computed_blocks(request)
        self._asked[key] = _Asked(num_tokens, monotonic() + self._timeout)
        quote = Quote(key, transfer_id, num_tokens)
        if not num_tokens:
            return [quote]
        digest = digest_of(request, num_tokens)
        offer = Offer(key, params.request_id, transfer_id, num_tokens, digest, num_tokens)
        offer.adapter = request.lora_request
        return [offer, quote]

    def holds_back(self, key: str) -> bool:
        return monotonic() < self._asked[key].deadline

    def finished(self, request: Request, latest_step: int) -> Blocks | Abandon:
        """The blocks that are now kept for the loan, unless some were evicted meanwhile."""
        asked = self._asked.pop(key := request.request_id)
        hit, num_tokens, *_ = self._manager.get_computed_blocks(request)
        if not 0 < asked.num_tokens <= num_tokens or monotonic() >= asked.deadline:
            return Abandon(key)
        self._lent[key] = hit
        for group in hit.blocks:
            self._manager.block_pool.touch(group)
        # vLLM caches a block when its step is scheduled, so a step in flight may be writing it.
        blocks: Blocks = hit.get_block_ids()
        self._unwritten.append((latest_step, Lend(key, blocks)))
        return blocks

    def written(self, returned_step: int) -> list[Order]:
        due: list[Order] = []
        while self._unwritten and self._unwritten[0][0] <= returned_step:
            due.append(self._unwritten.popleft()[1])
        return due

    def settled(self, key: str) -> None:
        if hit := self._lent.pop(key, None):
            for group in hit.blocks:
                self._manager.block_pool.free_blocks(reversed(group))  # tails are evicted first
