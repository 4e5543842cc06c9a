"""Moves KV blocks between two processes' own tensors, under leases that always end.

docs/library.md shows how to use it, and docs/architecture.md how it works.
"""

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.claims import Claim
from kvrelay.transfer.leases import Lease
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.ranks import serve_rank
from kvrelay.transfer.side import Receipt
from kvrelay.transfer.transceiver import Receiver, Sender

__all__ = [
    "BlockTable",
    "Claim",
    "Lease",
    "Pool",
    "Receipt",
    "Receiver",
    "Sender",
    "Ticket",
    "TransceiverConfig",
    "TransferCancelled",
    "TransferError",
    "TransferTimeout",
    "serve_rank",
]
