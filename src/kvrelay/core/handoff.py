"""What coordinators and workers tell each other, beyond OpenAI's fields."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.core.config import LegOrder
from kvrelay.core.errors import BadRequest
from kvrelay.core.layout import Positive
from kvrelay.core.ticket import Id, Ticket

Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=2**32)]], Meta(min_length=1)]


class LoanRequest(Struct):
    """The body of `POST /loans`, which asks a worker to lend what it has cached of a prompt."""

    tokens: Tokens
    cache_salt: str | None = None
    transfer_id: Id | None = None


class Loan(Struct, frozen=True, omit_defaults=True):
    """A lease on a prompt's first `num_tokens`, which a ctx can pull instead of computing them."""

    ticket: Ticket
    num_tokens: Positive
    patience_ms: Annotated[int, Meta(gt=0, lt=2**31)] | None = None  # then the ctx computes them


class LoanReply(Struct):
    loan: Loan | None  # None if nothing of the prompt is cached


class Borrowing(Struct):
    """The body of `POST /borrowings`, which has a worker pull a loan into its cache."""

    tokens: Tokens
    cache_salt: str | None
    loan: Loan


class DisaggregatedParams(Struct, omit_defaults=True):
    """Makes a request one leg of a hand-off. Ctx's reply fills in the ticket's fields."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    schedule_style: LegOrder = "context_first"
    transfer_id: Id | None = None
    epoch: str | None = None
    host: str | None = None
    port: int | None = None
    timeout_ms: int | None = None
    signature: str = ""
    loan: Loan | None = None  # for a context leg

    @classmethod
    def carrying(cls, ticket: Ticket, style: LegOrder) -> "DisaggregatedParams":
        return cls("context_only", style, **msgspec.structs.asdict(ticket))

    def ticket(self) -> Ticket:
        try:
            return msgspec.convert(self, Ticket, from_attributes=True)
        except msgspec.ValidationError as error:
            raise BadRequest(f"disaggregated_params holds no valid ticket: {error}") from None


class ContextLeg(Struct, frozen=True):
    """Prefill the prompt, lease its blocks and answer with the ticket."""

    transfer_id: str | None = None  # None leaves it to ctx
    style: LegOrder = "context_first"
    loan: Loan | None = None


class GenerationLeg(Struct, frozen=True):
    """Collect the ticket's blocks and decode."""

    ticket: Ticket
    resample_first_token: bool = False  # vLLM's routers change ctx's sampling settings


class Timings(Struct, omit_defaults=True):
    """Where one choice's time went. Each process fills in the stages that it knows of."""

    routing_ms: float | None = None
    ctx_queue_ms: float | None = None
    prefill_ms: float | None = None
    gen_queue_ms: float | None = None
    transfer_ms: float | None = None
    decode_ms: float | None = None
    after_prefill_ms: float | None = None  # the part of the hand-off that prefill did not hide
    transfer_bytes: int | None = None
    transport: str | None = None
    coordinator_queue_ms: float | None = None  # only if it had to wait for room on a gen
    # Of the pull of a cached prefix, which comes before ctx's queue.
    pull_ms: float | None = None
    pull_copy_ms: float | None = None  # the part of that in which bytes moved
    pulled_tokens: int | None = None
    pull_transport: str | None = None
    pull_error: str | None = None

    def update(self, other: "Timings") -> None:
        for name, value in msgspec.to_builtins(other).items():  # which leaves out what is unset
            setattr(self, name, value)


class LoadFailure(Struct, frozen=True):
    message: str
    code: str


class LoadOutcome(Struct, frozen=True):
    """`GET /transfers/{id}`: how a load ended, which an engine's own reply may leave out."""

    timings: Timings | None = None
    error: LoadFailure | None = None
