"""The ticket that ctx gives out for a lease, and the identities that it is made of."""

import hmac
import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

# Raise it whenever a control message changes: workers pair only at equal versions.
PROTOCOL_VERSION = 4

Id = Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]


class Ticket(Struct, frozen=True):
    """All that gen needs to collect a lease. It works once, and only for the lease's own prompt."""

    transfer_id: Id
    epoch: Id
    host: Annotated[str, Meta(min_length=1, max_length=255)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    timeout_ms: Annotated[int, Meta(gt=0, lt=2**53)]
    signature: str = ""

    def signed(self, secret: str | None) -> "Ticket":
        fields = self.transfer_id, self.epoch, self.host, self.port, self.timeout_ms
        return msgspec.structs.replace(self, signature=sign(secret, "ticket", *fields))

    def is_authentic(self, secret: str | None) -> bool:
        return signatures_match(self.signature, self.signed(secret).signature)


def new_id() -> str:
    """A fresh transfer id or epoch."""
    return secrets.token_hex(12)


def sign(secret: str | None, *fields: str | int) -> str:
    if not secret:
        return ""
    return hmac.new(secret.encode(), msgspec.msgpack.encode(fields), "sha256").hexdigest()


def signatures_match(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
