"""The connector in vLLM's scheduler: it turns the life of a request into orders."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from kvrelay.core.config import Role, cluster_secret
from kvrelay.core.events import Load
from kvrelay.core.hashing import prompt_digest
from kvrelay.core.ticket import Id, Ticket, new_id
from kvrelay.integrations.vllm.orders import (
    Abandon,
    Decline,
    Expect,
    Fetch,
    Lend,
    Offer,
    Order,
    SchedulerStats,
    Step,
)

Request = Any  # vLLM's

_COMPLETED = ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
_REMEMBERED_TICKETS = 4096


class SchedulerSide:
    """A client writes `kv_transfer_params`, and an exception here ends the engine: none raises."""

    block_pool: Any  # vLLM's
    blank_ticket: Ticket  # the sender's, but for a transfer id

    def __init__(self, role: Role) -> None:
        self._role = role
        self._orders: list[Order] = []
        self._requests: dict[str, Request] = {}
        self._offered: dict[str, Offer] = {}  # until prefill ends
        self._expected: set[str] = set()  # until they are given blocks
        self._collectors: dict[str, str] = {}  # the request that took each shared ticket
        self._waits_for: dict[str, str] = {}  # the sibling that is loading the same prompt
        self._held: dict[str, list[int]] = {}
        self._holders: Counter[int] = Counter()  # by block, since prompts share them
        self._tokens = {"prefilled": 0, "generated": 0}
        self._reported: SchedulerStats | None = None

    def arrive(self, request: Request) -> None:
        self._requests[key := request.request_id] = request
        if self._role == "ctx" or not _params(request).get("do_remote_prefill"):
            return
        tickets = _tickets(request)
        if request.abort_immediately:
            self._orders += [Decline(key, _request_id(request), ticket) for ticket in tickets]
        elif _params(request).get("shared") and tickets:
            self._share(request, tickets)
        else:
            self._expect(request, tickets[0] if len(tickets) == 1 else None)

    def _expect(self, request: Request, ticket: Ticket | None) -> None:
        self._expected.add(request.request_id)
        self._orders.append(Expect(request.request_id, _request_id(request), ticket))

    def _share(self, request: Request, tickets: list[Ticket]) -> None:
        """vLLM gives the same parameters to each prompt and choice of a client's request.

        The first with a ticket's prompt collects it. The others then find its blocks in the cache.
        """
        key, digests = request.request_id, _params(request).get("digests")
        digest = _digest(request).hex()
        pairs = zip(tickets, digests if isinstance(digests, list) else (), strict=False)
        for ticket in (ticket for ticket, theirs in pairs if theirs == digest):
            if (collector := self._collectors.setdefault(ticket.transfer_id, key)) == key:
                if len(self._collectors) > _REMEMBERED_TICKETS:
                    del self._collectors[next(iter(self._collectors))]
                self._waits_for.pop(key, None)
                self._expect(request, ticket)
                return
            self._waits_for[key] = collector
        if len(tickets) == 1 and tickets[0].transfer_id not in self._collectors:
            self._orders.append(Decline(key, _request_id(request), tickets[0]))  # another prompt's

    def tokens_to_load(self, request: Request, cached: int) -> int | None:
        """None if vLLM is to ask again later."""
        if (key := request.request_id) in self._expected:
            return int(request.num_prompt_tokens - cached)
        sibling = self._waits_for.get(key)
        return None if sibling in self._expected or sibling in self._held else 0

    def allocated(self, request: Request, blocks: Any, to_load: int) -> None:
        """vLLM calls it again after a load and after a preemption."""
        key, length = request.request_id, request.num_prompt_tokens
        if key in self._expected:
            self._expected.remove(key)
            if to_load:
                table = self._hold(key, blocks.get_block_ids()[0])
                self._orders.append(Fetch(key, table, length - to_load, length, _digest(request)))
            else:  # vLLM has its reasons to compute the prompt, such as prompt_logprobs
                self._orders.append(Abandon(key))
        elif self._role == "ctx" and key not in self._offered and _wants_lease(request):
            offer = Offer(
                key, _request_id(request), _transfer_id(request), length, _digest(request)
            )
            self._offered[key] = offer
            self._orders.append(offer)

    def finished(self, request: Request, blocks: list[int]) -> dict[str, Any] | None:
        """The reply's `kv_transfer_params`, if the blocks are now leased."""
        self._requests.pop(key := request.request_id, None)
        self._waits_for.pop(key, None)
        self._tokens["generated"] += request.num_output_tokens
        offer = self._offered.pop(key, None)
        if offer and request.status.name in _COMPLETED:
            self._orders.append(Lend(key, self._hold(key, blocks)))
            ticket = msgspec.structs.replace(self.blank_ticket, transfer_id=offer.transfer_id)
            return {
                "do_remote_decode": False,
                "do_remote_prefill": True,
                "tickets": [msgspec.to_builtins(ticket.signed(cluster_secret()))],
                "digests": [offer.digest.hex()],
                "request_id": offer.request_id,
            }
        if offer or key in self._expected or key in self._held:
            self._expected.discard(key)
            self._orders.append(Abandon(key))
        return None

    def settled(self, keys: Iterable[str]) -> None:
        for key in keys:
            for block in self._held.pop(key, ()):
                if holders := self._holders.pop(block) - 1:
                    self._holders[block] = holders

    @property
    def needs_step(self) -> bool:
        """Only a step carries orders and news out, and the end of a lease back."""
        return bool(self._orders or self._held) or self._stats() != self._reported

    def step(self, scheduled: Mapping[str, int]) -> Step:
        for key, count in scheduled.items():
            if request := self._requests.get(key):
                self._tokens["prefilled"] += min(count, _prompt_left(request))
        orders, self._orders, self._reported = self._orders, [], self._stats()
        prefilling = [key for key in scheduled if key in self._offered]
        return Step(orders, self._reported, not scheduled, prefilling)

    def _hold(self, key: str, blocks: list[int]) -> list[int]:
        self._held[key] = blocks
        self._holders.update(blocks)
        return blocks

    def _stats(self) -> SchedulerStats:
        pool, requests = self.block_pool, self._requests.values()
        total, unused = pool.num_gpu_blocks - 1, pool.get_num_free_blocks()  # less the null block
        held = len(self._holders)
        # vLLM does not count the unused blocks that have a hash. When it is idle, all that do are.
        cached = min(unused, len(pool.cached_block_hash_to_block))
        blocks = {"free": unused - cached, "cached": cached, "active": total - unused - held}
        tokens = sum(_prompt_left(r) if self._role == "ctx" else r.num_tokens for r in requests)
        load = Load(len(requests), tokens)
        return SchedulerStats(
            {"total": total, **blocks, "held": held}, dict(self._tokens), load, len(self._expected)
        )


def _params(request: Request) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def _wants_lease(request: Request) -> bool:
    return bool(_params(request).get("do_remote_decode")) and request.prompt_embeds is None


def _prompt_left(request: Request) -> int:
    return int(max(0, request.num_prompt_tokens - request.num_computed_tokens))


def _request_id(request: Request) -> str:
    """The client's, for logs and fault rules. vLLM's own has a prefix and a random end."""
    return str(_params(request).get("request_id") or request.request_id)[:256]


def _transfer_id(request: Request) -> str:
    try:
        return msgspec.convert(_params(request).get("transfer_id"), Id)
    except msgspec.ValidationError:
        return new_id()


def _tickets(request: Request) -> list[Ticket]:
    try:
        return msgspec.convert(_params(request).get("tickets"), list[Ticket])
    except msgspec.ValidationError:
        return []


def _digest(request: Request) -> bytes:
    """Equal tokens have other KV under another adapter, or where they stand for other media."""
    adapter = request.lora_request
    context = (
        request.cache_salt or None,
        adapter and (adapter.lora_name, adapter.lora_path),
        [feature.identifier for feature in request.mm_features or ()],
        request.prompt_embeds is None,
    )
    return prompt_digest(request.prompt_token_ids or (), ascii(context))
