"""Which transports a receiving rank tries for one sending rank, and how each would be used."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvrelay.core.errors import TransferError
from kvrelay.transfer.data import sample
from kvrelay.transfer.data.requests import SenderRank
from kvrelay.transfer.plan.pieces import Pattern
from kvrelay.transfer.plan.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol.messages import Terms
from kvrelay.transfer.transport import TRANSPORTS, environment, nixl
from kvrelay.transfer.transport.interface import MIB, Transport

log = logging.getLogger(__name__)

ALIGNMENT = 16  # of the widest unit that a kernel copies
GPU_SLOT_BYTES = 16 * MIB  # at least: each chunk costs a launch and a wait on both sides
STREAMED_SLOT_BYTES = MIB  # between CPUs, TCP's chunks wait for no answer, so each can fit a cache


class Method(NamedTuple):
    """A transport, and what it reads."""

    transport: Transport
    direct: frozenset[int]  # the groups that go from pool to pool; the others are packed
    slot_bytes: int  # of each half of a lane's slot; 0 if no group is packed
    lanes: int


def choose_backend(name: str) -> str:
    """What `cache_transceiver_config.backend` comes to here. Blocks."""
    if name.upper() == "NIXL":
        try:
            nixl.warm_up()
        except TransferError as error:
            log.warning("the backend NIXL cannot be used, so UCX is: %s", error)
        else:
            return "NIXL"
    elif name.upper() not in ("DEFAULT", "UCX"):
        log.warning("kvrelay has no backend %r, so UCX is used: it has UCX and NIXL", name)
    return "UCX"


def allowed_transports(terms: Terms) -> list[str]:
    """By this side's settings and environment."""
    has_fabric = environment.ucx_tls_without_tcp() is not None
    allowed = {
        "nixl": has_fabric and terms.backend == "NIXL",
        "cuda_ipc": environment.is_allowed("cuda_ipc"),
        "cma": environment.is_allowed("cma"),
        "ucx": has_fabric,
        "tcp": environment.is_allowed("tcp") and terms.allow_tcp,
    }
    return [name for name in TRANSPORTS if allowed[name]]


def methods(
    pool: Pool,
    sender: SenderRank,
    routes: Mapping[int, Route],
    patterns: Mapping[int, Pattern],
    terms: Terms,
) -> Iterator[Method]:
    """The best first. `routes` and `patterns` are by group, and the latter may lack any."""
    devices = {sender.device, pool.device.type}
    for transport in _transports(sender, terms):
        reaches_pools = devices <= transport.memory
        if not (reaches_pools or "cpu" in transport.memory):
            continue
        direct = frozenset[int]()
        if transport.name == "cuda_ipc":  # its kernel converts whatever differs
            direct = frozenset(routes)
        elif reaches_pools:
            shortest = transport.shortest_piece
            direct = frozenset(g for g in patterns if patterns[g].is_worth_reading(shortest))
        if direct and (terms.allow_mapped_reads or transport.name == "tcp"):
            yield _sized(transport, direct, pool, routes, terms, devices)
        # Where a pool cannot be shared or registered, a slot still can.
        yield _sized(transport, frozenset(), pool, routes, terms, devices)


def _transports(sender: SenderRank, terms: Terms) -> Iterator[Transport]:
    names = [name for name in allowed_transports(terms) if name in sender.transports]
    is_local = sender.host_id == environment.host_id()
    has_rdma = sender.has_rdma and bool(environment.rdma_adapters())
    for name in names:
        # Without RDMA, UCX has only shared memory left to offer, and TCP is quicker than that.
        is_slower = name == "ucx" and not has_rdma and "tcp" in names
        if (
            is_local or name == "tcp" or (has_rdma and TRANSPORTS[name].crosses_hosts)
        ) and not is_slower:
            yield TRANSPORTS[name]


def _sized(
    transport: Transport,
    direct: frozenset[int],
    pool: Pool,
    routes: Mapping[int, Route],
    terms: Terms,
    devices: set[str],
) -> Method:
    if not (packed := [route for group, route in routes.items() if group not in direct]):
        return Method(transport, direct, 0, transport.connections)
    lanes, halves = transport.connections, terms.staging_bytes // 2
    wanted = STREAMED_SLOT_BYTES if transport.name == "tcp" else transport.read_bytes
    if "cuda" in devices:
        wanted = max(transport.read_bytes, GPU_SLOT_BYTES)
    whole_pool = max(route.block_bytes * pool.groups[route.group].blocks for route in packed)
    one_block = max(route.block_bytes for route in packed)
    least = max(one_block, sample.CHUNK_BLOCKS * sample.BLOCK_BYTES)
    slot_bytes = max(min(wanted, whole_pool, halves // lanes), least)
    slot_bytes = -(-slot_bytes // ALIGNMENT) * ALIGNMENT
    return Method(transport, direct, slot_bytes, min(lanes, halves // slot_bytes))
