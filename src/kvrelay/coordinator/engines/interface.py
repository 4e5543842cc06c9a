"""What an engine provides: the clients' routes, and `Legs`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.relay.leases import Leases
from kvrelay.core.errors import Unavailable
from kvrelay.core.handoff import Loan, LoanRequest
from kvrelay.http.server import Server

if TYPE_CHECKING:
    from kvrelay.coordinator.relay.relay import Relay


class Interrupted(Unavailable):
    """A leg's worker was paused, or given other weights. That is nobody's fault."""


class RequestCounts(Protocol):
    @property
    def open(self) -> int: ...

    @property
    def refused(self) -> int: ...


class Engine(ABC):
    @abstractmethod
    def add_routes(self, server: Server, relay: "Relay") -> RequestCounts:
        """Serve the clients' routes, by handing `Legs` to `relay.run`."""

    def routing_problem(self) -> str | None:
        """Why some prompts cannot be routed by cache, though the workers' indexes are sound."""
        return None


class Legs(ABC):
    """The two requests that answer a client: prefill on a ctx, then decode on a gen.

    The relay picks the workers, and calls the legs again after a failure. They raise KVRelayError.
    """

    timeline: Timeline

    # What routing goes by. None of it reaches a worker.
    tokens: Sequence[int] = ()  # empty if they are not known
    salt: str | None = None
    model: str | None = None  # None if every worker will do
    only_gen: Member | None = None  # the one that holds state which the request refers to

    hands_off = True  # if not, one gen serves the whole request
    overlapped = False  # ctx answers before it has prefilled
    can_retry = True
    can_borrow = True  # whether a cached prefix would be of use to it
    loan: Loan | None = None  # for the next `prefill` to carry

    async def find_tokens(self) -> None:  # noqa: B027
        """Fill in `tokens` and `salt`. It is called once, and only if a router goes by cache."""

    def when_timed(self, callback: Callable[[], None]) -> None:
        """After a success, call back once the timeline has all that the workers will report."""
        callback()

    async def ask_for_loan(
        self, lender: Member, asked: LoanRequest, patience: float
    ) -> Loan | None:
        return await lender.lend(asked, self.timeline.request_id, patience)

    @abstractmethod
    async def prefill(self, ctx: Member, leases: Leases) -> bool:
        """Take each transfer id from `leases`. False if gen has to compute the prompt after all."""

    @abstractmethod
    async def decode(
        self, gen: Member, leases: Leases | None, on_output: Callable[[], None]
    ) -> None:
        """Collect `leases`, or with None compute the prompt too. What stays in them is released.

        Call `on_output` before the first piece of a stream goes to the client.
        """
