"""Joins an engine's ranks to its rank 0 by TCP, whether they are on its host or on others."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kvrelay.core.config import Role, WorkerConfig, cluster_secret
from kvrelay.core.errors import ConfigError
from kvrelay.core.network import is_loopback
from kvrelay.core.ticket import sign
from kvrelay.http.sockets import advertised_host, listen
from kvrelay.transfer import Pool, serve_rank
from kvrelay.transfer.blocking import LoopThread
from kvrelay.transfer.transport.environment import host_id

log = logging.getLogger(__name__)

# Every rank calls it with a value, and gets all ranks' values with rank 0's first.
Gather = Callable[[Any], list[Any]]
# For each side: rank 0's sockets to the other ranks in order, or another's one socket to rank 0.
RankSockets = Mapping[Role, Sequence[socket.socket]]

_JOIN_SECONDS = 120
_PROOF_SECONDS = 5


def join_ranks(
    rank: int, gather: Gather, config: WorkerConfig, sides: Iterable[Role]
) -> RankSockets:
    """Every rank calls it."""
    return {side: _join(rank, gather, config, side) for side in sides}


def follow_rank_0(config: WorkerConfig, pool: Pool, sockets: RankSockets) -> Future[None]:
    """Move this rank's share of each transfer, on a thread, until rank 0 shuts down."""

    async def serve() -> None:
        settings = config.cache_transceiver_config
        async with asyncio.TaskGroup() as sides:
            for (sock,) in sockets.values():
                host = _own_host(sock, config)
                sides.create_task(
                    serve_rank(pool, sock, config=settings, host=host, tls=config.tls)
                )

    thread = LoopThread()
    following = asyncio.run_coroutine_threadsafe(serve(), thread.loop)
    following.add_done_callback(lambda _: thread.stop())
    return following


def _join(rank: int, gather: Gather, config: WorkerConfig, role: Role) -> list[socket.socket]:
    hosts = gather(host_id())
    if len(hosts) == 1:
        return []
    try:
        if rank:
            address, nonce = gather(None)[0]
            return [_dial(address, _proof(nonce, role, rank))]
        if len(set(hosts)) > 1 and is_loopback(config.hostname):
            raise ConfigError("the ranks are on several hosts, so the connector needs a `hostname`")
        with listen(config, 0) as listener:
            nonce = secrets.token_hex(16)
            gather(((advertised_host(config), listener.getsockname()[1]), nonce))
            return _accept(listener, [_proof(nonce, role, other) for other in range(1, len(hosts))])
    except OSError as error:
        raise ConfigError(
            f"the ranks could not meet ({error}): each needs a way to rank 0's `hostname`, "
            "and the same KVRELAY_CLUSTER_SECRET"
        ) from None


def _own_host(rank_0: socket.socket, config: WorkerConfig) -> str:
    """Where a rank above 0 listens for KV: on the address by which it has reached rank 0."""
    used: str = rank_0.getsockname()[0]
    return config.hostname if is_loopback(config.hostname) or is_loopback(used) else used


def _proof(nonce: str, role: Role, rank: int) -> bytes:
    """Of a rank's number, its engine and the secret. All have the same length."""
    return sign(nonce + (cluster_secret() or ""), "rank", role, rank).encode()


def _dial(address: tuple[str, int], proof: bytes) -> socket.socket:
    connection = socket.create_connection(address, _JOIN_SECONDS)
    connection.sendall(proof)
    if not connection.recv(1):
        connection.close()
        raise ConnectionRefusedError("rank 0 has refused this one")
    return connection


def _accept(listener: socket.socket, proofs: list[bytes]) -> list[socket.socket]:
    joined: dict[bytes, socket.socket] = {}
    deadline = time.monotonic() + _JOIN_SECONDS
    while len(joined) < len(proofs):
        listener.settimeout(max(deadline - time.monotonic(), 0))
        connection, (peer, *_) = listener.accept()
        connection.settimeout(_PROOF_SECONDS)
        try:
            with connection.makefile("rb") as stream:
                proof = stream.read(len(proofs[0]))
        except OSError:
            proof = b""
        if proof in proofs and joined.setdefault(proof, connection) is connection:
            connection.sendall(b"+")
        else:
            log.warning("refused %s, which is no rank of this engine or has another secret", peer)
            connection.close()
    return [joined[proof] for proof in proofs]
