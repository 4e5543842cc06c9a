"""One sender-receiver pair, and whether two peers may form one."""

from typing import Any, Protocol

import torch
from msgspec import Struct

from kvrelay.core.layout import describe_mismatch
from kvrelay.transfer.clock import Deadline
from kvrelay.transfer.messages import Hello, ProtocolError
from kvrelay.transfer.plan import Route, routes


class Wire(Protocol):
    """A control connection."""

    def send(self, message: Struct, /) -> None: ...

    def close(self) -> None: ...


class Link:
    silence: Deadline

    def __init__(self, wire: Wire, name: str) -> None:
        self.wire = wire
        self.name = name  # host:port
        self.peer: Hello | None = None
        self.heartbeat: Deadline | None = None
        self.routes: list[Route] = []
        self.channel: int | None = None  # this side's movers know the UCX workers by it
        self.attachment: int | None = None  # the receiver's `channel`, once both sides know it
        self.answers: dict[int, Any] = {}  # by rank, to the command that all movers are at
        self.ready = False  # for pulls, on a receiver
        self.mapped = False
        self.transport: str | None = None
        self.nbytes = 0
        self.seconds = 0.0

    def describe(self) -> dict[str, Any]:
        return {
            "peer": self.name,
            "epoch": self.peer and self.peer.epoch,
            "transport": self.transport,
            "mapped": self.mapped,
            "bytes": self.nbytes,
            "gbps": self.nbytes / self.seconds / 1e9 if self.seconds else None,
        }


def pair(sender: Hello, receiver: Hello) -> list[Route]:
    """The routes between two peers, or a ProtocolError that names the field which forbids them."""
    models = iter([("model", sender.model, receiver.model)])
    # The layout first: another dtype also changes the model's fingerprint, and says more.
    if mismatch := sender.layout.mismatch(receiver.layout) or describe_mismatch(models):
        raise ProtocolError(f"the sender's and the receiver's {mismatch}")
    for hello in sender, receiver:
        if any(g.heads % hello.ranks and hello.ranks % g.heads for g in hello.layout.groups):
            raise ProtocolError(f"the KV heads cannot be divided over {hello.ranks} ranks")
    found = routes(sender, receiver, getattr(torch, sender.layout.dtype).itemsize)
    block_bytes = max(route.block_bytes for route in found)
    if block_bytes > (slot_bytes := min(sender.slot_bytes, receiver.slot_bytes)):
        raise ProtocolError(
            f"a block of {block_bytes} bytes does not fit in a staging slot of {slot_bytes}: "
            "raise staging_mib, or lower tokens_per_block"
        )
    return found
