"""Moves KV blocks between two processes' own tensors, under leases that always end.

docs/library.md shows how to use it, and docs/architecture.md how it works.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kvrelay.core.config import TlsConfig, TransceiverConfig
from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.protocol.base import Receipt
from kvrelay.transfer.protocol.receiver import Claim
from kvrelay.transfer.protocol.sender import Lease

if TYPE_CHECKING:
    from kvrelay.transfer.blocking import BlockingReceiver, BlockingSender
    from kvrelay.transfer.pool import Pool
    from kvrelay.transfer.transceiver import Receiver, Sender, serve_rank

__all__ = [
    "BlockTable",
    "BlockingReceiver",
    "BlockingSender",
    "Claim",
    "Lease",
    "Pool",
    "Receipt",
    "Receiver",
    "Sender",
    "Ticket",
    "TlsConfig",
    "TransceiverConfig",
    "TransferCancelled",
    "TransferError",
    "TransferTimeout",
    "serve_rank",
]

# These need torch. They load when first used, so that the protocol and the transports run without.
_MODULES = {
    "BlockingReceiver": "blocking",
    "BlockingSender": "blocking",
    "Pool": "pool",
    "Receiver": "transceiver",
    "Sender": "transceiver",
    "serve_rank": "transceiver",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
