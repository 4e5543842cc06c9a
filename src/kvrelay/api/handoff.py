"""What coordinators and workers tell each other, beyond OpenAI's fields."""

from typing import Literal

import msgspec
from msgspec import Struct

from kvrelay.core.config import ScheduleStyle
from kvrelay.core.errors import BadRequest
from kvrelay.core.ticket import Id, Ticket


class DisaggregatedParams(Struct, omit_defaults=True):
    """Makes a request one leg of a hand-off. Ctx's reply fills in the ticket's fields."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    schedule_style: ScheduleStyle = "context_first"
    transfer_id: Id | None = None
    epoch: str | None = None
    host: str | None = None
    port: int | None = None
    timeout_ms: int | None = None
    signature: str = ""

    @classmethod
    def carrying(cls, ticket: Ticket, style: ScheduleStyle) -> "DisaggregatedParams":
        return cls("context_only", style, **msgspec.structs.asdict(ticket))

    def ticket(self) -> Ticket:
        try:
            return msgspec.convert(self, Ticket, from_attributes=True)
        except msgspec.ValidationError as error:
            raise BadRequest(f"disaggregated_params holds no valid ticket: {error}") from None


class KVTransferParams(Struct):
    """vLLM's form of the same. Its routers copy ctx's object to gen unread, tickets included."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    tickets: list[Ticket] = []  # one for each choice


class ContextLeg(Struct, frozen=True):
    """Prefill the prompt, lease its blocks and answer with the ticket."""

    transfer_id: str | None = None  # None leaves it to ctx
    style: ScheduleStyle = "context_first"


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

    def update(self, other: "Timings") -> None:
        for name in self.__struct_fields__:
            if (value := getattr(other, name)) is not None:
                setattr(self, name, value)
