"""Our keys in `kv_transfer_params`, a field that goes through an engine to its connector."""

from contextlib import suppress
from typing import Annotated, TypedDict

import msgspec
from msgspec import Meta

from kvrelay.core.config import LegOrder
from kvrelay.core.handoff import Loan, Timings
from kvrelay.core.ticket import Id, Ticket

FOR_EACH_PROMPT = "tickets", "digests", "cached_tokens"


class TransferParams(TypedDict, total=False):
    request_id: str  # the client's, for logs and fault rules

    # A prefill leg.
    do_remote_decode: bool
    transfer_id: Id  # a coordinator picks it, and sends no request that has siblings
    schedule_style: LegOrder
    loan: Loan  # of a prefix, to pull first
    lend_prefix: bool  # instead of a prefill, it asks for a loan

    # Its reply, which goes into the decode leg.
    do_remote_prefill: bool
    tickets: list[Ticket]
    digests: list[str]  # of each ticket's prompt
    cached_tokens: list[int]  # of each ticket's prompt, those that ctx did not compute
    shared: bool  # among the request's prompts and choices, which find their tickets by digest
    # These two are only for the coordinator.
    pull: Timings  # of the loan. Its tokens are among the cached ones, and none if it has failed
    preempted: bool

    # A decode leg.
    bookmarks: object  # a list of `Bookmark`s: the answer so far, which the API server takes out
    output_token_ids: list[Annotated[int, Meta(ge=0)]]  # and puts their tokens here
    confirm_finish: bool  # since the engine's own reply may not tell of an abort

    # Its reply.
    finish_confirmed: bool


def read_params(given: object) -> TransferParams:
    """Those that are valid. A client may have written them, so this never raises."""
    valid = TransferParams()
    if isinstance(given, dict):
        for name in TransferParams.__optional_keys__ & given.keys():
            with suppress(msgspec.ValidationError, UnicodeError):
                valid.update(msgspec.convert({name: given[name]}, TransferParams, strict=False))
    return valid
