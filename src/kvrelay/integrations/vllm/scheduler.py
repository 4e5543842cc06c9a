"""The connector in vLLM's scheduler: it turns the life of a request into orders."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvrelay.core.events import Load
from kvrelay.core.handoff import Loan
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.integrations.vllm.lender import Lender
from kvrelay.integrations.vllm.orders import (
    NULL_BLOCK,
    Abandon,
    Advance,
    Blocks,
    Decline,
    Expect,
    Fetch,
    Lend,
    Offer,
    Order,
    SchedulerStats,
    Step,
)
from kvrelay.integrations.vllm.params import Params, decode_params
from kvrelay.integrations.vllm.prompts import (
    Request,
    count_as_cached,
    digest_of,
    prompt_left,
    stop_before_last_token,
)
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.siblings import Siblings, is_later_prompt

_COMPLETED = ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")


@dataclass
class _Tracked:
    """A request that vLLM has not finished."""

    request: Request
    params: Params
    to_lend: bytes | None = None  # the digest of its whole prompt, if it is to be leased
    cached_tokens: int = 0
    offer: Offer | None = None  # its own, or a sibling's
    first_step: int = 0  # in which it computes anything
    ticket: Ticket | None = None  # of its load
    waits_for: str | None = None  # the sibling that is loading the same prompt
    loan: Loan | None = None  # of a prefix, to pull before the prefill
    pulling: int | None = None  # the tokens of it that were to be loaded

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.request)

    @cached_property
    def load_digest(self) -> bytes:
        return digest_of(self.request, self.loan.num_tokens) if self.loan else self.digest


class SchedulerSide:
    """An exception here ends the engine, so no request causes one."""

    kv_cache_manager: Any  # vLLM's
    blank_ticket: Ticket  # the sender's, but for a transfer id

    def __init__(self, settings: Settings, is_paused: Callable[[], bool]) -> None:
        self.returned = 0  # the latest step that every rank has answered
        self._settings, self._is_paused = settings, is_paused
        self._steps = 0
        self._cache_was_reset = False
        self._roles, self._stops_short = settings.roles, settings.stops_short
        self._orders: list[Order] = []
        self._requests: dict[str, _Tracked] = {}
        self._overlapped: dict[str, int] = {}  # prefills that a decoder follows, and how far
        self._expected: set[str] = set()  # until they are given blocks
        self._siblings = Siblings()
        self._pulls: dict[str, bytes] = {}  # the prefixes that are being loaded
        self._held: dict[str, Blocks] = {}
        self._holders: Counter[int] = Counter()  # by block, since prompts share them
        self._tokens = {"prefilled": 0, "generated": 0, "pulled": 0}
        self._reported: SchedulerStats | None = None

    @cached_property
    def _lender(self) -> Lender:
        return Lender(self._settings, self.kv_cache_manager)

    def arrive(self, request: Request) -> None:
        if (params := Params(request)).asks_for_loan and self._settings.lends:
            self._orders += self._lender.arrive(request, params)
            return
        tracked = self._requests[request.request_id] = _Tracked(request, params)
        if params.wants_load and "gen" in self._roles:
            self._arrive_to_load(tracked)
        elif params.wants_lease and "ctx" in self._roles:
            if is_later_prompt(request.request_id):
                return
            tracked.to_lend = tracked.digest
            if self._stops_short:
                stop_before_last_token(request)
            loan = params.loan()
            if loan and self._settings.borrows and loan.num_tokens < request.num_prompt_tokens:
                tracked.loan = loan
                self._expect(tracked, loan.ticket)

    def tokens_to_load(self, request: Request, cached: int) -> int | None:
        """None if vLLM is to ask again later."""
        if (key := request.request_id) in self._lender:
            return None if self._lender.holds_back(key) else 0
        tracked = self._requests[key]
        tracked.cached_tokens = cached
        if key in self._expected:
            if tracked.loan and tracked.load_digest in self._pulls.values():
                return None  # that pull will leave the prefix in the cache
            return max(0, self._end_of_load(tracked) - cached)
        sibling = tracked.waits_for
        return None if sibling in self._expected or sibling in self._held else 0

    def allocated(self, request: Request, blocks: Any, to_load: int) -> None:
        """vLLM calls it again after a load and after a preemption."""
        if (key := request.request_id) in self._lender:
            return
        tracked = self._requests[key]
        if key in self._expected:
            if to_load:
                self._expected.remove(key)
                self._fetch(tracked, self._hold(key, blocks.get_block_ids()), to_load)
                return
            # It has the tokens, or its reasons to compute them, such as prompt_logprobs.
            self._abandon(key)
        if tracked.to_lend and not tracked.offer:
            self._offer(tracked, tracked.to_lend)

    def finished(self, request: Request, blocks: Blocks) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM is to keep the blocks, and the reply's `kv_transfer_params`."""
        if request.request_id in self._lender:
            return self._lend_prefix(request), None
        tracked = self._requests.pop(key := request.request_id, None)
        self._overlapped.pop(key, None)
        self._tokens["generated"] += request.num_output_tokens
        offer = tracked.offer if tracked else None
        has_lease = offer is not None and offer.key == key
        if offer and request.status.name in _COMPLETED:
            if has_lease:
                self._orders.append(Lend(key, self._hold(key, blocks)))
            return has_lease, decode_params(offer, self.blank_ticket)
        if has_lease or key in self._expected or key in self._held:
            self._abandon(key)
        return False, None

    def note_reset(self) -> None:
        """vLLM has tried to empty its pool, and has every connector empty its own cache."""
        self._cache_was_reset |= self._stats().cache_is_empty

    def settled(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._lender.settled(key)
            self._pulls.pop(key, None)
            for group in self._held.pop(key, ()):
                for block in group:
                    if holders := self._holders.pop(block) - 1:
                        self._holders[block] = holders

    @property
    def needs_step(self) -> bool:
        """Only a step carries orders and news out, and the end of a lease back."""
        has_work = self._orders or self._held or self._cache_was_reset
        return bool(has_work) or self._stats() != self._reported

    def step(self, scheduled: Mapping[str, int], preempted: Iterable[str] = ()) -> Step:
        self._steps += 1
        for key, count in scheduled.items():
            if tracked := self._requests.get(key):
                tracked.first_step = tracked.first_step or self._steps
                self._tokens["prefilled"] += min(count, prompt_left(tracked.request))
        # A decoder may be reading the blocks that these have lost.
        for key in self._overlapped.keys() & preempted:
            del self._overlapped[key]
            self._abandon(key)
        self._orders += map(self._advance, self._overlapped)
        self._orders += self._lender.written(self.returned)
        for key in self._hopeless_loads(is_idle=not scheduled):
            self._abandon(key)
        orders, self._orders, self._reported = self._orders, [], self._stats()
        was_reset, self._cache_was_reset = self._cache_was_reset, False
        return Step(self._steps, self.returned, orders, self._reported, not scheduled, was_reset)

    def _offer(self, tracked: _Tracked, digest: bytes) -> None:
        request, params = tracked.request, tracked.params
        # After a load that has failed, vLLM starts again from no computed token.
        pulled = tracked.pulling and (tracked.pulling if request.num_computed_tokens else 0)
        self._tokens["pulled"] += pulled or 0
        offer = Offer(
            request.request_id,
            request_id=params.request_id,
            transfer_id=params.transfer_id() or new_id(),
            num_tokens=request.num_prompt_tokens,
            digest=digest,
            cached_tokens=tracked.cached_tokens + (pulled or 0),
            pulled_tokens=pulled,
            adapter=request.lora_request,
        )
        tracked.offer = offer if params.transfer_id() else self._siblings.first_offer(offer)
        if tracked.offer is offer:
            self._orders.append(offer)
            if params.is_overlapped:
                self._overlapped[offer.key] = 0

    def _arrive_to_load(self, tracked: _Tracked) -> None:
        key, params = tracked.request.request_id, tracked.params
        tickets = params.tickets()
        if tracked.request.abort_immediately:
            self._orders += [Decline(key, params.request_id, ticket) for ticket in tickets]
        elif params.is_shared and tickets:
            self._share(tracked, tickets)
        else:
            self._expect(tracked, tickets[0] if len(tickets) == 1 else None)

    def _expect(self, tracked: _Tracked, ticket: Ticket | None) -> None:
        tracked.ticket = ticket
        self._expected.add(key := tracked.request.request_id)
        self._orders.append(Expect(key, tracked.params.request_id, ticket))

    def _abandon(self, key: str) -> None:
        self._expected.discard(key)
        self._orders.append(Abandon(key))

    def _share(self, tracked: _Tracked, tickets: list[Ticket]) -> None:
        """The first sibling with a ticket's prompt collects it. The rest find it in the cache."""
        key, params, digest = tracked.request.request_id, tracked.params, tracked.digest.hex()
        pairs = zip(tickets, params.digests(), strict=False)
        for ticket in (ticket for ticket, theirs in pairs if theirs == digest):
            if (collector := self._siblings.collector(ticket, key)) == key:
                tracked.waits_for = None
                self._expect(tracked, ticket)
                return
            tracked.waits_for = collector
        is_alone = len(tickets) == 1 and not is_later_prompt(key)
        if is_alone and self._siblings.collector(tickets[0], key) == key:
            self._orders.append(Decline(key, params.request_id, tickets[0]))  # another prompt's

    def _end_of_load(self, tracked: _Tracked) -> int:
        if tracked.loan:
            return tracked.loan.num_tokens
        return int(tracked.request.num_prompt_tokens - self._stops_short)

    def _fetch(self, tracked: _Tracked, blocks: Blocks, to_load: int) -> None:
        request, end = tracked.request, self._end_of_load(tracked)
        fetch = Fetch(request.request_id, blocks, end - to_load, end, tracked.load_digest)
        fetch.adapter = request.lora_request
        self._orders.append(fetch)
        if tracked.loan:
            fetch.patience_ms, tracked.pulling = tracked.loan.patience_ms, to_load
            self._pulls[fetch.key] = tracked.load_digest
        elif tracked.ticket:
            count_as_cached(request, min(tracked.params.cached_tokens(tracked.ticket), end))

    def _lend_prefix(self, request: Request) -> bool:
        if isinstance(lent := self._lender.finished(request, self._steps), Abandon):
            self._orders.append(lent)
            return False
        self._hold(request.request_id, lent)
        return True

    def _hopeless_loads(self, is_idle: bool) -> list[str]:
        """They would hold another server's blocks, so their tokens are computed here instead.

        A paused engine begins no load, and may resume with other weights. An idle one that has not
        begun a pull lacks the room: its blocks may be lent to the very server that is lending.
        """
        if self._is_paused():
            return list(self._expected)
        if is_idle and not self._pulls:
            return [key for key in self._expected if self._requests[key].loan]
        return []

    def _advance(self, key: str) -> Advance:
        """Only tokens whose step has returned are written on every rank and every stage.

        vLLM caches a block when it schedules it, so a hit may be another request's, which is
        written only once this request's own first step has returned.
        """
        tracked = self._requests[key]
        request = tracked.request
        written = request.num_computed_tokens - request.num_in_flight_tokens
        ready = min(written, request.num_prompt_tokens - 1)  # the end goes with the Lend
        if ready <= self._overlapped[key] or not 0 < tracked.first_step <= self.returned:
            return Advance(key, None, 0)
        self._overlapped[key] = ready
        return Advance(key, self.kv_cache_manager.get_block_ids(key), ready)

    def _hold(self, key: str, blocks: Blocks) -> Blocks:
        self._held[key] = blocks
        for group in blocks:
            self._holders.update(group)
        return blocks

    def _stats(self) -> SchedulerStats:
        pool = self.kv_cache_manager.block_pool
        total, unused = pool.num_gpu_blocks - 1, pool.get_num_free_blocks()  # less the null block
        held = len(self._holders) - (NULL_BLOCK in self._holders)
        # vLLM does not count the unused blocks that have a hash. When it is idle, all that do are.
        cached = min(unused, len(pool.cached_block_hash_to_block))
        blocks = {"free": unused - cached, "cached": cached, "active": total - unused - held}
        load = Load(len(self._requests), sum(map(self._load_of, self._requests.values())))
        return SchedulerStats(
            {"total": total, **blocks, "held": held},
            dict(self._tokens),
            load,
            len(self._expected),
            self._is_paused(),
        )

    def _load_of(self, tracked: _Tracked) -> int:
        prefills = tracked.to_lend or "gen" not in self._roles
        return prompt_left(tracked.request) if prefills else int(tracked.request.num_tokens)
