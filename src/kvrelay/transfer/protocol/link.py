"""One sender-receiver pair, and whether two peers may form one."""

from collections.abc import Sequence

from kvrelay.core.layout import KVLayout, describe_mismatch
from kvrelay.core.stats import LinkStats
from kvrelay.transfer.geometry.routes import Route, routes
from kvrelay.transfer.protocol.clock import Deadline
from kvrelay.transfer.protocol.messages import Hello, ProtocolError, Terms
from kvrelay.transfer.protocol.ports import Wire


class Link:
    silence: Deadline
    terms: Terms  # once the peer has said Hello
    timeout: float  # likewise: the shorter of the two sides', in seconds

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

    def describe(self) -> LinkStats:
        return {
            "peer": self.name,
            "epoch": self.peer.epoch if self.peer else None,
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
        _check_division(hello.layout, hello.ranks)
    found = routes(sender.layout, receiver.layout, itemsizes, sender.ranks, receiver.ranks)
    if not any(route.source == route.target == 0 for route in found):  # it reads the lease's word
        raise ProtocolError("the two first stages must have a layer in common")
    block_bytes = max(route.block_bytes for route in found)
    if 2 * block_bytes > (staging_bytes := (sender.terms & receiver.terms).staging_bytes):
        raise ProtocolError(
            f"two blocks of {block_bytes} bytes do not fit in {staging_bytes} bytes of staging: "
            "raise staging_mib, or lower tokens_per_block"
        )
    return found


def _check_division(layout: KVLayout, ranks: int) -> None:
    each, rest = divmod(ranks, layout.stages)
    for group in layout.groups:
        split = group.layers_by_stage()
        if rest or len(split) != layout.stages or split[-1].stop != group.layers:
            raise ProtocolError(f"the layers cannot be divided over {ranks} ranks as stated")
        if group.heads % each and each % group.heads:
            raise ProtocolError(f"the KV heads cannot be divided over {each} ranks")
