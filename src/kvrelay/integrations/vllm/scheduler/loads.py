"""A request's load of another server's blocks: a hand-off, or the pull of a loan."""

from collections.abc import Iterable
from time import monotonic

from kvrelay.core.recent import Recent
from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.scheduler.prompts import count_as_cached
from kvrelay.integrations.vllm.scheduler.siblings import is_later_prompt
from kvrelay.integrations.vllm.scheduler.states import Phase, Requests, Tracked
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.node.orders import Blocks, Decline, Expect, Fetch


class Loads:
    def __init__(self, settings: Settings, requests: Requests) -> None:
        self._settings, self._requests = settings, requests
        self._collectors = Recent[str, str]()  # by transfer id: the request that has come first

    def arrive(self, tracked: Tracked) -> None:
        tickets = tracked.params.get("tickets", [])
        if tracked.request.abort_immediately:
            self._decline(tracked, *tickets)
        elif tracked.params.get("shared") and tickets:
            self._share(tracked, tickets)
        else:
            self.expect(tracked, tickets[0] if len(tickets) == 1 else None)

    def expect(self, tracked: Tracked, ticket: Ticket | None) -> None:
        tracked.ticket = ticket
        self._requests.orders.append(Expect(tracked.key, tracked.request_id, ticket))
        self._requests.move(tracked, Phase.EXPECTED)

    def tokens_to_load(self, tracked: Tracked) -> int | None:
        """None if vLLM is to ask again later."""
        if self._waits_for_another(tracked):
            return None
        if tracked.phase is not Phase.EXPECTED:
            return 0
        return max(0, self._end_of_load(tracked) - tracked.cached_tokens)

    def fetch(self, tracked: Tracked, blocks: Blocks, to_load: int) -> None:
        request, end = tracked.request, self._end_of_load(tracked)
        fetch = Fetch(
            tracked.key,
            blocks,
            start=end - to_load,
            num_tokens=end,
            digest=tracked.load_digest,
            adapter=request.lora_request,
        )
        if tracked.loan:
            fetch.patience_ms, tracked.pulling = tracked.loan.patience_ms, to_load
            tracked.pulling_since = monotonic()
        elif tracked.ticket:
            tickets, counts = tracked.params["tickets"], tracked.params.get("cached_tokens", [])
            cached = dict(zip(tickets, counts, strict=False)).get(tracked.ticket, 0)
            count_as_cached(request, min(cached, end))
        self._requests.orders.append(fetch)
        self._requests.move(tracked, Phase.LOADING, blocks)

    def hopeless(self, is_paused: bool, is_idle: bool) -> Iterable[Tracked]:
        """They would hold another server's blocks, so their tokens are computed here instead.

        A paused engine begins no load, and may resume with other weights. An idle one that has not
        begun a pull lacks the room: its blocks may be lent to the very server that is lending.
        """
        expected = self._requests.those(Phase.EXPECTED)
        if is_paused:
            return expected
        return (each for each in expected if each.loan) if is_idle and not self._pulls() else ()

    def _share(self, tracked: Tracked, tickets: list[Ticket]) -> None:
        """The first sibling with a ticket's prompt collects it. The rest find it in the cache."""
        key, digest = tracked.key, tracked.digest.hex()
        pairs = zip(tickets, tracked.params.get("digests", []), strict=False)
        for ticket in (ticket for ticket, theirs in pairs if theirs == digest):
            tracked.sibling = self._collectors.setdefault(ticket.transfer_id, key)
            if tracked.sibling == key:
                self.expect(tracked, ticket)
                return
        is_alone = len(tickets) == 1 and not is_later_prompt(key)
        if tracked.sibling:
            self._requests.move(tracked, Phase.FOLLOWING)
        elif is_alone and self._collectors.setdefault(tickets[0].transfer_id, key) == key:
            self._decline(tracked, *tickets)  # it is another prompt's

    def _decline(self, tracked: Tracked, *tickets: Ticket) -> None:
        self._requests.orders += [
            Decline(tracked.key, tracked.request_id, each) for each in tickets
        ]

    def _waits_for_another(self, tracked: Tracked) -> bool:
        """Whose load will leave this one's tokens in the cache."""
        if tracked.phase is Phase.FOLLOWING:
            sibling = self._requests.by_key.get(tracked.sibling or "")
            return bool(sibling and (sibling.phase is Phase.EXPECTED or sibling.held))
        if tracked.phase is Phase.EXPECTED and tracked.loan:
            return any(other.load_digest == tracked.load_digest for other in self._pulls())
        return False

    def _pulls(self) -> list[Tracked]:
        return [each for each in self._requests.those(Phase.LOADING, Phase.DRAINING) if each.loan]

    def _end_of_load(self, tracked: Tracked) -> int:
        if tracked.loan:
            return tracked.loan.num_tokens
        return int(tracked.request.num_prompt_tokens - self._settings.stops_short)
