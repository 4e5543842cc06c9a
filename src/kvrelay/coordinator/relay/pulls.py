"""One attempt's pull of a cached prefix: the loan that it asks for, and what it learns from it."""

import asyncio
import logging
import math
from time import monotonic

from msgspec.structs import replace

from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.loads import ByTransfer
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline, ms_since, to_microsecond
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.routing.router import RoutedLeg
from kvrelay.core.errors import KVRelayError, TransferCancelled
from kvrelay.core.handoff import Loan, LoanRequest, Timings
from kvrelay.http.client import Silent

log = logging.getLogger(__name__)

# A pull may take as long as computing its tokens would, and this much more to set its link up.
_SETUP_SECONDS = 1.0


class PrefixPull:
    """Whatever goes wrong here costs the request a recompute, and nothing else."""

    def __init__(
        self, route: RoutedLeg[Member], timeline: Timeline, transfer_timeout: float
    ) -> None:
        assert route.pull
        assert isinstance(route.pull.lender, Member)
        self._route, self._timeline, self._lender = route, timeline, route.pull.lender
        self._leases = Leases(self._lender, self._timeline.request_id, transfer_timeout)
        self._patience = min(_SETUP_SECONDS + route.pull.computing, transfer_timeout)
        self._started, self._asking_ms = monotonic(), 0.0

    async def ask_for_loan(self, dialect: Dialect, request: ClientRequest) -> Loan | None:
        """Before the context leg, which carries the loan."""
        loan, timings = None, self._timeline.timings
        asked = LoanRequest(list(request.tokens), request.salt, self._leases.new())
        self._timeline.lender = self._lender.url
        try:
            async with asyncio.timeout(self._patience):
                loan = await dialect.ask_for_loan(request, self._lender, asked, self._patience)
        except (TimeoutError, Silent):  # the same patience, by whichever clock ran out first
            timings.pull_error = f"{self._lender.client.name} was too slow to lend"
        except KVRelayError as error:
            timings.pull_error = str(error)
        if timings.pull_error:
            log.warning("ctx will compute a prefix that was not lent: %s", timings.pull_error)
        self._asking_ms = ms_since(self._started)
        return loan and replace(loan, patience_ms=math.ceil(1000 * self._patience))

    async def ask_for_details(self, loan: Loan, told: Timings, is_urgent: bool) -> None:
        """For a pull of which the context leg has told only the tokens and the time.

        The decode leg waits for the details of a good pull only if the client is to be given them.
        """
        transfer_id, timings = loan.ticket.transfer_id, self._timeline.timings
        loads = self._route.candidate.loads

        def note_copy(outcomes: ByTransfer) -> None:
            if (outcome := outcomes.get(transfer_id)) and (copy := outcome.timings):
                timings.pull_copy_ms, timings.pull_transport = copy.transfer_ms, copy.transport

        def note_copy_late(outcomes: ByTransfer) -> None:
            note_copy(outcomes)
            self._learn(timings)

        if told.pulled_tokens:
            timings.update(told)
            if is_urgent:
                note_copy(await loads.now([transfer_id]))
            else:
                loads.later([transfer_id], note_copy_late)
            return
        outcome = (await loads.now([transfer_id])).get(transfer_id)
        if outcome and outcome.error and outcome.error.code != TransferCancelled.code:
            timings.pull_error = outcome.error.message
        else:
            timings.pull_error = (
                f"the loan was withdrawn, or took over {loan.patience_ms} ms to pull"
            )

    def end(self) -> str:
        """Once the context leg has ended, in whatever way. Returns the outcome."""
        timings = self._timeline.timings
        timings.pull_ms = to_microsecond((timings.pull_ms or 0) + self._asking_ms)
        if timings.pulled_tokens:
            self._leases.forget()
            self._route.candidate.note_wait(self._route, self._started + timings.pull_ms / 1000)
            self._learn(timings)
            return "pulled"
        self._leases.release()
        if timings.pull_error:
            self._route.note_failed_pull(monotonic())
            return "failed"
        return "skipped"

    def _learn(self, timings: Timings) -> None:
        if timings.pulled_tokens and timings.pull_ms and timings.pull_copy_ms is not None:
            whole, copying = timings.pull_ms / 1000, timings.pull_copy_ms / 1000
            self._route.note_pull(timings.pulled_tokens, copying, whole - copying, monotonic())
