"""A request's `kv_transfer_params`. A client writes them, so nothing here raises."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from kvrelay.core.handoff import Loan, Timings
from kvrelay.core.ticket import Id, Ticket

OUTPUT_TOKENS = "output_token_ids"  # of an answer that is to be continued


class Params:
    def __init__(self, request: Any) -> None:
        given = request.kv_transfer_params
        self._fields: Mapping[str, Any] = given if isinstance(given, dict) else {}
        self.wants_lease = self._is("do_remote_decode") and request.prompt_embeds is None
        self.wants_load = self._is("do_remote_prefill")
        self.asks_for_loan = self._is("lend_prefix")
        # For the reply to a request that was not aborted, since vLLM's own may not tell.
        self.confirmation = {"finish_confirmed": True} if self._is("confirm_finish") else None
        self.is_shared = self._is("shared")
        self.is_overlapped = self._fields.get("schedule_style") == "generation_first"
        # The client's, for logs and fault rules. vLLM's own has a prefix and a random end.
        self.request_id = str(self._fields.get("request_id") or request.request_id)[:256]

    def transfer_id(self) -> str | None:
        """A coordinator picks it, and sends no request that has siblings."""
        transfer_id: str | None = self._read("transfer_id", Id)
        return transfer_id

    def tickets(self) -> list[Ticket]:
        return self._read("tickets", list[Ticket]) or []

    def loan(self) -> Loan | None:
        loan: Loan | None = self._read("loan", Loan)
        return loan

    def output_token_ids(self, vocab_size: int) -> list[int]:
        tokens = self._read(OUTPUT_TOKENS, list[Annotated[int, msgspec.Meta(ge=0)]]) or []
        return tokens if max(tokens, default=0) < vocab_size else []

    def digests(self) -> list[str]:
        """For each ticket, that of its prompt."""
        return self._read("digests", list[str]) or []

    def cached_tokens(self, ticket: Ticket) -> int:
        """Those of the ticket's prompt that the prefill server did not compute."""
        counts = self._read("cached_tokens", list[int]) or []
        return int(dict(zip(self.tickets(), counts, strict=False)).get(ticket, 0))

    def _is(self, name: str) -> bool:
        return bool(self._fields.get(name))

    def _read(self, name: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self._fields.get(name), kind)
        except msgspec.ValidationError:
            return None


def decode_params(
    ticket: Ticket, digest: bytes, request_id: str, cached_tokens: int, pull: Timings | None
) -> dict[str, Any]:
    """Those with which a decoder collects a lease.

    A `pull` that has failed has no tokens. Those of one that has not are among the cached ones.
    """
    return {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "tickets": [msgspec.to_builtins(ticket)],
        "digests": [digest.hex()],
        "cached_tokens": [cached_tokens],
        "shared": True,
        "request_id": request_id,
    } | ({"pull": msgspec.to_builtins(pull)} if pull else {})
