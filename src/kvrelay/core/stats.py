"""What a worker tells operators, in `GET /stats` and `GET /transfers`.

The rows are dicts, because the transfer library gives them to its callers as such.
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
    idle_adapters: NotRequired[list[str]]  # this host's RDMA adapters, on a link that uses TCP
    sends: NotRequired[bool]  # in a worker's, which may have links in both directions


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
    sequences: dict[str, int] | UnsetType = UNSET  # unless the engine has metrics of its own
    preemptions: int | UnsetType = UNSET
