"""Which transports a receiving rank tries for one sending rank, and how each would be used."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.transfer.data import sample
from kvrelay.transfer.data.requests import SenderRank
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol.messages import Backend, Terms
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


def choose_backend(name: str) -> Backend:
    """What `cache_transceiver_config.backend` comes to here. It blocks, to load the libraries."""
    if name.upper() not in get_args(Backend):
        log.warning("kvrelay has no backend %r, so UCX is used: it has UCX and NIXL", name)
    wanted: Backend = "UCX"
    if name.upper() == "NIXL":
        wanted = "NIXL"
    elif name.upper() == "DEFAULT" and environment.rdma_adapters() and nixl.package():
        wanted = "DEFAULT"
    try:
        if wanted != "UCX":
            nixl.warm_up()
    except TransferError as error:
        log.warning("the backend NIXL cannot be used, so UCX is: %s", error)
        return "UCX"
    return wanted


def allowed_transports(terms: Terms, tls: TlsConfig | None = None) -> list[Transport]:
    """By this side's settings and environment, the best first."""
    allowed = [
        transport
        for transport in TRANSPORTS.values()
        if transport.is_allowed()
        and (transport.one_sided or terms.allow_tcp)
        and not (transport.one_sided and transport.crosses_hosts and bars_rdma(tls))
        and (transport.backend is None or terms.backend in (transport.backend, "DEFAULT"))
    ]
    return sorted(allowed, key=lambda transport: transport.backend != terms.backend)


def bars_rdma(tls: TlsConfig | None) -> bool:
    """A network card reads KV as it lies in memory, so nothing can seal it."""
    return tls is not None and not tls.trusted_fabric


def methods(
    pool: Pool,
    sender: SenderRank,
    routes: Mapping[int, Route],
    patterns: Mapping[int, Pattern],
    terms: Terms,
    tls: TlsConfig | None = None,
) -> Iterator[Method]:
    """The best first. `routes` and `patterns` are by group, and the latter may lack any."""
    devices = {sender.device, pool.device.type}
    for transport in _transports(sender, terms, tls):
        reaches_pools = devices <= transport.memory
        if not (reaches_pools or "cpu" in transport.memory):
            continue
        direct = frozenset[int]()
        if transport.maps:  # the kernel converts whatever differs
            direct = frozenset(routes)
        elif reaches_pools and (transport.one_sided or not tls):  # a cipher cannot gather pieces
            shortest = transport.shortest_piece
            direct = frozenset(g for g in patterns if patterns[g].is_worth_reading(shortest))
        if direct and (terms.allow_mapped_reads or not transport.one_sided):
            yield _sized(transport, direct, pool, routes, terms, devices)
        # Where a pool cannot be shared or registered, a slot still can.
        yield _sized(transport, frozenset(), pool, routes, terms, devices)


def _transports(sender: SenderRank, terms: Terms, tls: TlsConfig | None) -> Iterator[Transport]:
    shared = [t for t in allowed_transports(terms, tls) if t.name in sender.transports]
    is_local = sender.host_id == environment.host_id()
    has_sockets = not all(transport.one_sided for transport in shared)
    for transport in shared:
        if not transport.crosses_hosts:
            serves = is_local
        elif not transport.one_sided or (
            transport.name in sender.rdma and transport.reaches_adapter()
        ):
            serves = True
        else:  # without RDMA it has only shared memory to offer, and sockets are quicker than that
            serves = is_local and (transport.backend == terms.backend or not has_sockets)
        if serves:
            yield transport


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
    wanted = transport.read_bytes if transport.one_sided else STREAMED_SLOT_BYTES
    if "cuda" in devices:
        wanted = max(transport.read_bytes, GPU_SLOT_BYTES)
    whole_pool = max(route.block_bytes * pool.groups[route.group].blocks for route in packed)
    one_block = max(route.block_bytes for route in packed)
    least = max(one_block, sample.CHUNK_BLOCKS * sample.BLOCK_BYTES)
    slot_bytes = max(min(wanted, whole_pool, halves // lanes), least)
    slot_bytes = -(-slot_bytes // ALIGNMENT) * ALIGNMENT
    return Method(transport, direct, slot_bytes, min(lanes, halves // slot_bytes))
