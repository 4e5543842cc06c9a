"""What the proxy asks of an engine: how it spells the two legs, and how its replies are read."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from aiohttp import web
from msgspec import Struct

from kvrelay.coordinator.fleet.members import Member, check_status
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.coordinator.tenants.tenant import Tenant
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.events import WorkerStatus
from kvrelay.core.handoff import Borrowing, Loan, LoanRequest, Timings
from kvrelay.core.relayed import LegReport
from kvrelay.core.usage import Usage
from kvrelay.http.client import Response

HandoffParams = dict[str, Any]  # the ticket, with all else that goes from ctx to gen


class Interrupted(Unavailable):
    """A leg has failed through nobody's fault, as when its worker was paused."""


class RoutedByLoad(KVRelayError):
    """Why a request's tokens cannot be had, which an operator should hear of."""


class PrefillLeg(Struct, frozen=True):
    request: ClientRequest
    ctx: Member
    transfer_id: str
    loan: Loan | None  # a cached prefix for ctx to pull first
    overlapped: bool  # the decode leg begins before the prefill has ended


class Prefilled(Struct, frozen=True):
    """What a prefill leg gives."""

    request: ClientRequest  # as the decode leg, and any retry, are to have it
    params: HandoffParams
    timings: Timings | None = None  # if ctx reports them
    # Ctx's counts, if gen's will not be the same.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    pull: Timings | None = None  # its tokens and time, if ctx tried the loan and has no `timings`
    was_preempted: bool = False  # which has ended the lease of an overlapped leg
    problem: str | None = None  # with the tokens by which it was routed
    running: "asyncio.Task[Prefilled] | None" = None  # the leg itself, if its ticket came early


class Dialect(ABC):
    """It keeps nothing but the cluster's settings."""

    paths: ClassVar[Sequence[str]]  # on which the engine generates
    queries: ClassVar[Sequence[tuple[str, str]]] = ()  # routes that any gen of the model answers
    names_models: ClassVar[bool]  # whether a request's `model` decides where it goes
    shows_progress: ClassVar[bool]  # whether a worker is heard from while a leg waits in its queue
    gains_from_overlap: ClassVar[bool]  # whether a gen has much to do before it can load KV
    pull_delay: ClassVar[float]  # the seconds that a pull takes besides its copy, until measured
    # The field that keeps caches apart on all of `paths`. Without one, there can be no tenants.
    salt_field: ClassVar[str | None] = None
    priority_header: ClassVar[str] = ""  # one that the engine reads in place of `priority`

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.style = config.schedule_style
        if self.style == "auto" and not self.gains_from_overlap:
            self.style = "context_first"
        # A leg's longest silence is over T, so that a worker's account of a timeout arrives first.
        self.query_patience = config.transfer_timeout + config.worker_timeout_ms / 1000
        self.patience = self.query_patience + (0 if self.shows_progress else config.queue_timeout)

    # The request.

    @abstractmethod
    def check(self, request: ClientRequest, http: web.Request) -> ClientRequest:
        """Refuse a leg's fields, and note what routing must know. It may run on any thread."""

    def confine(self, request: ClientRequest, tenant: Tenant) -> ClientRequest:
        """Keep to `tenant` whatever else the engine stores under a name that a client can give.

        The request has its salt, and has lost its `priority`. An engine that has priorities may be
        given that of `request.standing`. It may run on any thread.
        """
        return request

    def split(self, request: ClientRequest) -> tuple[list[ClientRequest], int]:
        """The requests that get hand-offs of their own, and how many each gets."""
        return [request], 1

    def join(self, replies: list[WorkerReply], usage: Usage) -> WorkerReply:
        """One reply, of those to all the choices that `split` has made."""
        raise NotImplementedError

    @abstractmethod
    async def tokenize(self, request: ClientRequest, worker: Member) -> ClientRequest:
        """With its `tokens` and `salt`. Only workers tokenize, so routing changes no prompt."""

    async def tokenize_on_gen(
        self, request: ClientRequest, gens: list[Member]
    ) -> ClientRequest | None:
        """The same, for an engine whose gens would otherwise do it again. None leaves it to ctx."""
        return None

    # The prefill leg.

    def can_hand_off(self, request: ClientRequest, ctx: Member) -> bool:
        return True

    def can_overlap(self, request: ClientRequest, ctx: Member) -> bool:
        """Whether the decode leg can begin before the prefill has ended."""
        return True

    async def ask_for_loan(
        self, request: ClientRequest, lender: Member, asked: LoanRequest, patience: float
    ) -> Loan | None:
        return await lender.lend(asked, request.id, patience)

    @abstractmethod
    def prefill_body(self, leg: PrefillLeg) -> bytes: ...

    def early_ticket(self, leg: PrefillLeg) -> Coroutine[Any, Any, Prefilled] | None:
        """For an overlapped leg: its ticket, without waiting for ctx's reply.

        It may be known from the start. None if that reply itself comes before the prefill.
        """
        return None

    @abstractmethod
    def read_ticket(self, leg: PrefillLeg, body: bytes) -> Prefilled: ...

    def join_tickets(self, parts: list[HandoffParams]) -> HandoffParams:
        """For one decode leg, those of the prompts of a batch that `split` has left whole."""
        raise NotImplementedError

    def gen_judges(self, request: ClientRequest) -> bool:
        """Whether a gen should serve alone, or refuse, a request that ctx has refused."""
        return True

    # The decode leg.

    @abstractmethod
    def decode_body(
        self, request: ClientRequest, gen: Member, params: HandoffParams | None
    ) -> bytes:
        """With None, gen computes the prompt too."""

    @abstractmethod
    def read_whole(self, request: ClientRequest, reply: WorkerReply, gen: Member) -> LegReport: ...

    @abstractmethod
    def stream(self, request: ClientRequest, answer: Answer) -> ResumableStream: ...

    async def stock_cache(
        self, request: ClientRequest, gen: Member, loan: Loan | None, patience: float
    ) -> None:
        """Have `gen` cache the request's `tokens`, or as many as are lent, for a stream to move."""
        if loan:
            body = msgspec.json.encode(Borrowing(list(request.tokens), request.salt, loan))
            status, _ = await gen.admin.fetch("POST", "/borrowings", patience, body, request.id)
            check_status(gen.admin, "/borrowings", status)

    # Failures.

    @abstractmethod
    def error_of(self, reply: WorkerReply, worker: str) -> KVRelayError:
        """What a reply stands for, whose status is not 200."""

    async def read_success(self, response: Response, worker: Member) -> bytes:
        """The body of a reply that is not for the client, unless it is an error."""
        if response.status != 200:
            raise self.error_of(await WorkerReply.read(response), worker.client.name)
        return await response.read_all()

    async def diagnose(
        self,
        error: KVRelayError,
        worker: Member,
        before: Mapping[Member, WorkerStatus],
        transfer_ids: list[str],
    ) -> KVRelayError:
        """The cause of a leg's failure, for an engine whose replies leave it out.

        `before` has the attempt's workers as they were when their legs began. `transfer_ids` are
        those that `worker` was to load. An `Aborted` that is returned is the client's answer.
        """
        return error
