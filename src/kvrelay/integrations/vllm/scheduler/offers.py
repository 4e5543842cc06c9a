"""A request's lease, on the blocks of its prefill or on a cached prefix that it asks to borrow.

Only a request wakes vLLM's scheduler. So to ask for a loan, the coordinator sends the prompt as a
request that is never scheduled, reads the loan from the side port, and hangs up. The abort that
follows lets the connector keep blocks until their transfer ends, as it does after a prefill.
"""

from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.core.config import cluster_secret
from kvrelay.core.handoff import Loan, LoanReply, Timings
from kvrelay.core.recent import Recent
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.core.transfer_params import TransferParams
from kvrelay.integrations.vllm.scheduler.prompts import digest_of
from kvrelay.integrations.vllm.scheduler.siblings import shared_by_choices
from kvrelay.integrations.vllm.scheduler.states import Phase, Requests, Tracked
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.node.orders import Advance, Announce, Blocks, Finish, Offer


class Offers:
    kv_cache_manager: Any  # vLLM's
    blank_ticket: Ticket  # the sender's, but for a transfer id

    def __init__(self, settings: Settings, requests: Requests) -> None:
        self.pulled_tokens = 0
        self._settings, self._requests = settings, requests
        self._replies = Recent[str, TransferParams]()  # the first choice's stands for all

    def offer_prefill(self, tracked: Tracked, digest: bytes) -> None:
        ticket = self._ticket_for(tracked)
        own = self._reply_for(tracked, ticket, digest)
        shared = None if "transfer_id" in tracked.params else shared_by_choices(tracked.key)
        tracked.reply = self._replies.setdefault(shared, own) if shared else own
        if tracked.reply is own:
            self._offer(tracked, ticket, tracked.request.num_prompt_tokens, digest)
            self._requests.orders.append(Announce(tracked.key, ticket.transfer_id, own))
            is_overlapped = tracked.params.get("schedule_style") == "generation_first"
            self._requests.move(tracked, Phase.STREAMING if is_overlapped else Phase.OFFERED)

    def advance(self, tracked: Tracked, returned: int) -> None:
        """Only tokens whose step has returned are written on every rank and every stage.

        vLLM caches a block when it schedules it, so a hit may be another request's, which is
        written only once this request's own first step has returned.
        """
        request, blocks = tracked.request, None
        written = request.num_computed_tokens - request.num_in_flight_tokens
        ready = min(written, request.num_prompt_tokens - 1)  # the end goes with the Finish
        if ready > tracked.ready_tokens and 0 < tracked.awaited_step <= returned:
            tracked.ready_tokens, blocks = ready, self.kv_cache_manager.get_block_ids(tracked.key)
        self._requests.orders.append(Advance(tracked.key, blocks, tracked.ready_tokens))

    def withdraw(self, tracked: Tracked) -> None:
        """A decoder may be reading the blocks that a preempted prefill has lost."""
        assert tracked.reply
        tracked.reply = tracked.reply | {"preempted": True}
        self._requests.abandon(tracked)

    def finish(self, tracked: Tracked, blocks: Blocks, payload: bytes = b"") -> None:
        self._requests.orders.append(Finish(tracked.key, blocks, payload))
        self._requests.move(tracked, Phase.LENT, blocks)

    def quote(self, tracked: Tracked) -> None:
        """Offer what is cached now. It holds no block yet, so a lost request can leak none."""
        _, num_tokens, *_ = self.kv_cache_manager.get_computed_blocks(tracked.request)
        timeout = self._settings.config.cache_transceiver_config.timeout
        tracked.cached_tokens, tracked.deadline = num_tokens, monotonic() + timeout
        ticket, loan = self._ticket_for(tracked), None
        if num_tokens:
            self._offer(tracked, ticket, num_tokens, digest_of(tracked.request, num_tokens))
            loan = Loan(ticket, num_tokens)
        self._requests.orders.append(Announce(tracked.key, ticket.transfer_id, LoanReply(loan)))
        self._requests.move(tracked, Phase.QUOTED)

    def keep_prefix(self, tracked: Tracked, latest_step: int) -> None:
        """Unless some of its blocks were evicted meanwhile."""
        hit, num_tokens, *_ = self.kv_cache_manager.get_computed_blocks(tracked.request)
        if not 0 < tracked.cached_tokens <= num_tokens or monotonic() >= tracked.deadline:
            self._requests.abandon(tracked)
            return
        for group in hit.blocks:
            self.kv_cache_manager.block_pool.touch(group)
        tracked.hit, tracked.awaited_step = hit, latest_step
        self._requests.move(tracked, Phase.UNWRITTEN, hit.get_block_ids())

    def free_prefix(self, tracked: Tracked) -> None:
        for group in tracked.hit.blocks:
            self.kv_cache_manager.block_pool.free_blocks(reversed(group))  # tails are evicted first

    def _reply_for(self, tracked: Tracked, ticket: Ticket, digest: bytes) -> TransferParams:
        reply = TransferParams(
            do_remote_decode=False,
            do_remote_prefill=True,
            tickets=[ticket],
            digests=[digest.hex()],
            cached_tokens=[tracked.cached_tokens],
            shared=True,
            request_id=tracked.request_id,
        )
        if tracked.pulling:
            # After a load that has failed, vLLM starts again from no computed token.
            pulled = tracked.pulling if tracked.request.num_computed_tokens else 0
            self.pulled_tokens += pulled
            reply["cached_tokens"][0] += pulled
            ms = round(1000 * (monotonic() - tracked.pulling_since), 3)
            reply["pull"] = Timings(pulled_tokens=pulled, pull_ms=ms)
        plain: TransferParams = msgspec.to_builtins(reply)  # for vLLM to encode
        return plain

    def _ticket_for(self, tracked: Tracked) -> Ticket:
        transfer_id = tracked.params.get("transfer_id") or new_id()
        return replace(self.blank_ticket, transfer_id=transfer_id).signed(cluster_secret())

    def _offer(self, tracked: Tracked, ticket: Ticket, num_tokens: int, digest: bytes) -> None:
        offer = Offer(
            tracked.key,
            tracked.request_id,
            ticket.transfer_id,
            num_tokens=num_tokens,
            digest=digest,
            adapter=tracked.request.lora_request,
        )
        self._requests.orders.append(offer)
