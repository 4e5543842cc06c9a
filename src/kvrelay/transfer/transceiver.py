"""Sender and Receiver: the state machines, joined to sockets, ranks and the event loop."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import ssl
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self

import msgspec

from kvrelay.core.config import TlsConfig, TransceiverConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.faults import Faults
from kvrelay.core.layout import BlockTable
from kvrelay.core.network import check_bind
from kvrelay.core.stats import FailedTransfer, LinkStats, LiveTransfer
from kvrelay.core.ticket import Ticket
from kvrelay.core.tls import credentials, dialling, explain
from kvrelay.http.handshake import accept_tls
from kvrelay.transfer.control.connection import MAX_INBOUND_FRAME_BYTES, ControlConnection
from kvrelay.transfer.control.ranks import obey_rank_0
from kvrelay.transfer.data.choice import bars_rdma
from kvrelay.transfer.data.rank import Rank
from kvrelay.transfer.faults import FaultyReceiver, FaultySender
from kvrelay.transfer.lifetime import abort_at_exit, keep_from_children
from kvrelay.transfer.parts import P, Parts
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol import messages
from kvrelay.transfer.protocol.base import BaseProtocol, Stats
from kvrelay.transfer.protocol.link import Link
from kvrelay.transfer.protocol.ports import Event
from kvrelay.transfer.protocol.receiver import Claim, ReceiverProtocol
from kvrelay.transfer.protocol.sender import Lease, SenderProtocol
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.lease_table import LeaseTable, MappedLeaseTable

log = logging.getLogger(__name__)

_ONLY_TLS = msgspec.msgpack.encode(
    messages.Reject("it speaks only TLS, and this side has no `tls`")
)


async def serve_rank(
    pool: Pool,
    sock: socket.socket,
    *,
    config: TransceiverConfig,
    host: str = "127.0.0.1",
    tls: TlsConfig | None = None,
) -> None:
    """Move this rank's share of each transfer, until rank 0 closes its end of `sock`.

    A sender's rank listens on `host`, which may be beyond loopback only if rank 0's may.
    It has `tls` just if rank 0 has.
    """
    rank, connection = await Rank.start(pool, config, host, tls=tls), ControlConnection()
    rank.report = connection.send
    abort_at_exit(rank)
    try:
        await obey_rank_0(connection, sock, rank.do, tls)
    finally:
        await rank.shutdown()


class _Transceiver(Generic[P]):
    def __init__(self, parts: Parts[P]) -> None:
        self._parts: Parts[P] = parts
        self._protocol: P = parts.protocol

    @property
    def epoch(self) -> str:
        return self._protocol.epoch

    @property
    def stats(self) -> Stats:
        return self._protocol.stats

    def links(self) -> list[LinkStats]:
        """Each peer, with its transport and the rate of its transfers so far."""
        links = [link.describe() for link in self._protocol.links if link.peer]
        for link in () if bars_rdma(self._parts.tls) else links:
            if "tcp" in (link["transport"] or "") and (adapters := environment.rdma_adapters()):
                link["idle_adapters"] = sorted(adapters)
        return links

    def transfers(self) -> list[LiveTransfer]:
        """Those in flight."""
        protocol: BaseProtocol[Any, Any] = self._protocol
        return [protocol.describe(transfer) for transfer in protocol.transfers()]

    def failures(self) -> list[FailedTransfer]:
        """The last few transfers that failed or timed out, oldest first."""
        return self._protocol.failures()

    async def shutdown(self) -> None:
        """Fail what is in flight, hand its blocks back, and close all connections. Repeatable."""
        if not self._parts.home.is_here:
            return
        if self._parts.loop.is_closed():
            self._parts.abort()
        else:
            await asyncio.shield(self._parts.begin_shutdown())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def __del__(self) -> None:
        if not (self._protocol.closed or sys.is_finalizing()) and self._parts.home.is_here:
            log.warning("a %s was collected without `await shutdown()`", type(self).__name__)
            self._parts.shut_down_soon()


class Sender(_Transceiver[SenderProtocol]):
    """Lends blocks of a pool to receivers. Use it on the event loop that started it."""

    @classmethod
    async def start(
        cls,
        pool: Pool,
        *,
        model: str = "",
        config: TransceiverConfig | None = None,
        host: str = "127.0.0.1",
        port: int | None = None,
        advertise: str | None = None,
        secret: str | None = None,
        allow_insecure_bind: bool = False,
        faults: Faults | None = None,
        ranks: Sequence[socket.socket] = (),
        tls: TlsConfig | None = None,
    ) -> "Sender":
        """Listen on `host`. Tickets name `advertise`, and receivers must have the same `model`.

        Whoever is admitted can read the whole pool, so a `host` beyond loopback needs a `secret`,
        or `allow_insecure_bind`. That holds for the other ranks' hosts too.

        `ranks` has a socket for each rank above 0, whose other end is given to `serve_rank`.
        With `tls` every connection is encrypted, and a receiver must have it too.
        """
        check_bind(host, is_allowed=bool(secret or allow_insecure_bind), credential="`secret`")
        config = config or TransceiverConfig()
        port = port or config.control_port
        try:
            listener = socket.create_server((host, port), family=_family(host))
        except OSError as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        keep_from_children(listener.fileno())
        parts = Parts[SenderProtocol](tls, table := LeaseTable())
        make_protocol = functools.partial(
            functools.partial(FaultySender, faults=faults) if faults else SenderProtocol,
            model=model,
            secret=secret,
            allow_insecure_bind=allow_insecure_bind,
            table=table,
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(listener.close)
            on_error.callback(table.close)
            await parts.start(make_protocol, pool, config, host, ranks)
            on_error.callback(parts.abort)
            parts.protocol.address = advertise or host, listener.getsockname()[1]
            accept: Callable[[], asyncio.Protocol] = functools.partial(_Accepted, parts.protocol)
            if tls:
                accept = functools.partial(_BeforeTls, parts, tls)
            parts.server = await parts.loop.create_server(
                accept, sock=listener, start_serving=False
            )
            await parts.server.start_serving()
            on_error.pop_all()
        return cls(parts)

    def offer(
        self,
        tables: Sequence[BlockTable] | None,
        *,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        payload: bytes = b"",
        transfer_id: str | None = None,
        request_id: str = "",
        event: Event | None = None,
    ) -> Lease:
        """Lease one table for each group, until `free` is called: once, however the lease ends.

        A receiver must show the same `num_tokens` and `digest`, and gets `payload` in its receipt.
        With None for `tables` the ticket comes first, and the blocks follow by `Lease.advance` and
        `Lease.finish`. If this raises, the blocks stay the caller's.

        On a GPU the blocks are read only after `event`, or else after the kernels that are now
        queued on the current stream.
        """
        return self._protocol.offer(
            tables,
            num_tokens,
            digest,
            free,
            payload,
            transfer_id=transfer_id,
            request_id=request_id,
            event=event,
        )

    def release(self, transfer_id: str) -> None:
        """End that lease. If it has not been offered yet, its `offer` will raise."""
        self._protocol.release(transfer_id)

    def ticket_for(self, transfer_id: str) -> Ticket:
        """The ticket that an `offer` with this id has, for a scheduler that needs it sooner."""
        return self._protocol.ticket_for(transfer_id)

    def check(self, transfer_id: str) -> None:
        """Raise what an `offer` with this id would, before any work is spent on it."""
        self._protocol.check(transfer_id)


class Receiver(_Transceiver[ReceiverProtocol]):
    """Collects leases into a pool. Use it on the event loop that started it."""

    @classmethod
    async def start(
        cls,
        pool: Pool,
        *,
        model: str = "",
        config: TransceiverConfig | None = None,
        host: str = "127.0.0.1",
        secret: str | None = None,
        faults: Faults | None = None,
        ranks: Sequence[socket.socket] = (),
        tls: TlsConfig | None = None,
    ) -> "Receiver":
        """The arguments are as in `Sender.start`. It listens nowhere, so `host` has no effect."""
        parts = Parts[ReceiverProtocol](tls)
        make_protocol = functools.partial(
            functools.partial(FaultyReceiver, faults=faults) if faults else ReceiverProtocol,
            model=model,
            secret=secret,
            dial=functools.partial(_dial, parts),
            map_table=MappedLeaseTable.open,
        )
        await parts.start(make_protocol, pool, config or TransceiverConfig(), host, ranks)
        return cls(parts)

    @property
    def stuck(self) -> int:
        """Blocks that could still be written a whole timeout after their transfer failed."""
        return self._protocol.stuck

    def claim(self, ticket: Ticket, request_id: str = "") -> Claim:
        """Connect to the ticket's sender, and keep its lease alive until `pull` or `release`."""
        return self._protocol.claim(ticket, request_id)

    def release(self, transfer_id: str) -> None:
        for claim in self._protocol.transfers():
            if claim.transfer_id == transfer_id:
                claim.release()


class _Accepted(ControlConnection):
    def __init__(self, protocol: SenderProtocol) -> None:
        super().__init__(MAX_INBOUND_FRAME_BYTES)
        self._protocol = protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        host, port, *_ = transport.get_extra_info("peername") or ("gone", 0)
        _join(
            self, self._protocol, self._protocol.accept(self, f"{host}:{port}"), messages.to_sender
        )


class _BeforeTls(asyncio.Protocol):
    """Takes the socket back from asyncio, whose own TLS server refuses peers without a word."""

    def __init__(self, parts: Parts[SenderProtocol], tls: TlsConfig) -> None:
        self._parts, self._tls = parts, tls

    def connection_made(self, transport: Any) -> None:
        with contextlib.closing(transport):
            sock = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        keep_from_children(sock.fileno())
        accept = functools.partial(_Accepted, self._parts.protocol)
        self._parts.connect(accept_tls(sock, accept, credentials(self._tls).for_members, _ONLY_TLS))


def _dial(parts: Parts[ReceiverProtocol], ticket: Ticket) -> ControlConnection:
    connection = ControlConnection()

    async def connect() -> None:
        if connection.closed:
            return
        link = next(link for link in parts.protocol.links if link.ticket is ticket)
        _join(connection, parts.protocol, link, messages.to_receiver)
        try:
            await parts.loop.create_connection(
                lambda: connection, ticket.host, ticket.port, ssl=dialling(parts.tls)
            )
        except ssl.SSLError as error:
            connection.connection_lost(ConnectionError(explain(error)))
        except Exception as error:  # whatever it was, the claims must hear of it
            connection.connection_lost(error)

    parts.connect(connect())
    return connection


def _join(
    connection: ControlConnection,
    protocol: BaseProtocol[Any, Any],
    link: Link,
    parse: Callable[[Any], messages.Message],
) -> None:
    connection.on_frame = lambda frame: protocol.on_message(link, parse(frame))
    connection.on_lost = lambda cause: protocol.on_lost(link, cause)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
