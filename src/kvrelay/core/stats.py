"""What a worker of either engine tells operators, in `GET /stats` and `GET /transfers`.

The rows are dicts, because the transfer library gives them to its callers as such. A field that
an older worker does not send needs a default, since workers of two versions may serve together.
"""

from typing import Literal, NotRequired, TypedDict

from msgspec import UNSET, Struct, UnsetType


class LinkStats(TypedDict):
    peer: str
    epoch: str | None
    backend: NotRequired[str]
    transport: str | None  # known after the first transfer
    mapped: bool
    bytes: int
    gbps: float | None
    sends: NotRequired[bool]  # on a vLLM server, which may have links in both directions


class LiveTransfer(TypedDict):
    transfer_id: str
    request_id: str
    peer: str | None
    state: Literal["moving", "waiting"]
    blocks: int
    age_ms: int


class FailedTransfer(TypedDict):
    request_id: str
    code: str
    message: str
    age_ms: int


class LiveTransfers(Struct, frozen=True):
    transfers: list[LiveTransfer]


class WorkerStats(Struct, frozen=True, kw_only=True):
    """The dicts are counts by name, which differ between the engines."""

    role: str
    epoch: str
    state: str
    blocks: dict[str, int]
    stuck_blocks: int  # of those that are held
    transfers: dict[str, int]
    failed_transfers: list[FailedTransfer] = []
    links: list[LinkStats]
    loan_links: list[LinkStats] = []  # a ctx's to its lenders, and a gen's to its borrowers
    tokens: dict[str, int]
    sequences: dict[str, int] | UnsetType = UNSET  # vLLM has metrics of its own for these two
    preemptions: int | UnsetType = UNSET
