"""One sender-receiver pair, and whether two peers may form one."""

from collections.abc import Sequence
from typing import Any

from kvrelay.core.layout import describe_mismatch
from kvrelay.transfer.plan.routes import Route, routes
from kvrelay.transfer.protocol.clock import Deadline
from kvrelay.transfer.protocol.messages import Hello, ProtocolError, Terms
from kvrelay.transfer.protocol.ports import Wire


class Link:
    silence: Deadline
    terms: Terms  # once the peer has said Hello

    def __init__(self, number: int, wire: Wire, name: str) -> None:
        self.number = number
        self.wire = wire
        self.name = name  # host:port
        self.peer: Hello | None = None
        self.heartbeat: Deadline | None = None
        self.transport: str | None = None
        self.mapped = False
        self.nbytes = 0
        self.seconds = 0.0

    def describe(self) -> dict[str, Any]:
        return {
            "peer": self.name,
            "epoch": self.peer and self.peer.epoch,
            "backend": self.terms.backend,
            "transport": self.transport,
            "mapped": self.mapped,
            "bytes": self.nbytes,
            "gbps": self.nbytes / self.seconds / 1e9 if self.seconds else None,
        }


def pair(sender: Hello, receiver: Hello, itemsizes: Sequence[int]) -> list[Route]:
    """The routes between two peers, or a ProtocolError that names the field which forbids them."""
    models = iter([("model", sender.model, receiver.model)])
    # The layout first: another dtype also changes the model's fingerprint, and says more.
    if mismatch := sender.layout.mismatch(receiver.layout) or describe_mismatch(models):
        raise ProtocolError(f"the sender's and the receiver's {mismatch}")
    for hello in sender, receiver:
        if any(g.heads % hello.ranks and hello.ranks % g.heads for g in hello.layout.groups):
            raise ProtocolError(f"the KV heads cannot be divided over {hello.ranks} ranks")
    found = routes(receiver.layout, itemsizes, sender.ranks, receiver.ranks)
    block_bytes = max(route.block_bytes for route in found)
    if 2 * block_bytes > (staging_bytes := (sender.terms & receiver.terms).staging_bytes):
        raise ProtocolError(
            f"two blocks of {block_bytes} bytes do not fit in {staging_bytes} bytes of staging: "
            "raise staging_mib, or lower tokens_per_block"
        )
    return found
