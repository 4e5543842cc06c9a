"""Sender and Receiver: the state machines, joined to sockets, movers and the event loop."""

import asyncio
import functools
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.faults import Faults
from kvrelay.core.layout import BlockTable, heads_of
from kvrelay.core.ticket import Ticket
from kvrelay.transfer import messages, moves
from kvrelay.transfer.claims import Claim, Claims
from kvrelay.transfer.control import Connection
from kvrelay.transfer.leases import Lease, Leases
from kvrelay.transfer.link import Link
from kvrelay.transfer.mover import Mover
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.ranks import connect_rank
from kvrelay.transfer.side import Side, Stats

log = logging.getLogger(__name__)

S = TypeVar("S", Leases, Claims)

_RANK_POLL_SECONDS = 0.005


class _Parts(Generic[S]):
    """All that the event loop refers to. The handle in front of it can so be collected."""

    side: S
    mover: Mover
    timeout: float

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.ranks: list[Connection] = []
        self.server: asyncio.Server | None = None
        self.dialling: set[asyncio.Task[None]] = set()
        self.shutdown: asyncio.Task[None] | None = None

    async def start(
        self,
        make_side: Callable[..., S],
        pool: Pool,
        config: TransceiverConfig,
        host: str,
        ranks: Sequence[socket.socket],
    ) -> None:
        for group, paged in zip(pool.layout.groups, pool.groups, strict=True):
            if paged.heads != (share := len(heads_of(0, 1 + len(ranks), group.heads))):
                raise ValueError(f"a rank should hold {share} KV heads, not {paged.heads}")
        self.timeout = config.timeout
        self.mover = await Mover.start(pool, config, host)
        self.mover.report = functools.partial(self.report, 0)
        for rank, sock in enumerate(ranks, 1):
            self.ranks.append(await connect_rank(sock, functools.partial(self.report, rank)))
        movers = [self.mover.do, *(rank.send for rank in self.ranks)]
        abilities = {
            "fence": self.mover.fence,
            "expect_answer": self.mover.expect_answer,
            "can_map": self.mover.can_map,
        }
        self.side = make_side(pool, movers, self.loop, config=config, **abilities)

    def report(self, rank: int, report: moves.Report) -> None:
        self.side.on_report(rank, report)

    def begin_shutdown(self) -> asyncio.Task[None]:
        if self.shutdown is None:
            if self.server:
                self.server.close()
            self.side.close()
            self.shutdown = self.loop.create_task(self._finish_shutdown())
        return self.shutdown

    def abort(self) -> None:
        """Shut down on this thread, because the event loop is gone."""
        for link in self.side.links:
            link.wire = Connection()  # its socket went with the loop
        self.side.close()
        self.mover.finish()

    async def _finish_shutdown(self) -> None:
        for task in self.dialling:
            task.cancel()
        await self.mover.shutdown()
        # Blocks go back once the other ranks are quiet too, which a frozen one never says.
        give_up = self.loop.time() + self.timeout
        while self.side.stats.in_flight and self.loop.time() < give_up:
            if all(rank.closed for rank in self.ranks):
                break
            await asyncio.sleep(_RANK_POLL_SECONDS)
        for rank in self.ranks:
            rank.close()


class _Transceiver(Generic[S]):
    def __init__(self, parts: _Parts[S]) -> None:
        self._parts: _Parts[S] = parts
        self._side: S = parts.side

    @property
    def epoch(self) -> str:
        return self._side.epoch

    @property
    def stats(self) -> Stats:
        return self._side.stats

    def links(self) -> list[dict[str, Any]]:
        """Each peer, with its transport and the rate of its transfers so far."""
        return [link.describe() for link in self._side.links if link.peer]

    async def shutdown(self) -> None:
        """Fail what is in flight, hand its blocks back, and free UCX and staging. Repeatable."""
        await asyncio.shield(self._parts.begin_shutdown())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def __del__(self) -> None:
        if self._side.closed or sys.is_finalizing():  # at exit the driver may be gone already
            return
        log.warning("a %s was collected without `await shutdown()`", type(self).__name__)
        if self._parts.loop.is_closed():
            self._parts.abort()
        else:
            self._parts.loop.call_soon_threadsafe(self._parts.begin_shutdown)


class Sender(_Transceiver[Leases]):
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
        faults: Faults | None = None,
        ranks: Sequence[socket.socket] = (),
    ) -> "Sender":
        """Listen on `host`. Tickets name `advertise`, and receivers must have the same `model`.

        `ranks` has a socket for each rank above 0, whose other end is given to `serve_rank`.
        """
        config = config or TransceiverConfig()
        port = port or config.control_port
        try:
            listener = socket.create_server((host, port), family=_family(host))
        except OSError as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        parts = _Parts[Leases]()
        make_side = functools.partial(Leases, model=model, secret=secret, faults=faults)
        await parts.start(make_side, pool, config, host, ranks)
        parts.side.address = advertise or host, listener.getsockname()[1]
        accept = functools.partial(_Accepted, parts.side)
        parts.server = await parts.loop.create_server(accept, sock=listener)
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
    ) -> Lease:
        """Lease one table for each group, until `free` is called: once, however the lease ends.

        A receiver must show the same `num_tokens` and `digest`, and gets `payload` with the commit.
        With None for `tables` the ticket comes first, and the blocks follow by `Lease.advance` and
        `Lease.finish`. If this raises, the blocks stay the caller's.
        """
        return self._side.offer(
            tables,
            num_tokens,
            digest,
            free,
            payload,
            transfer_id=transfer_id,
            request_id=request_id,
        )

    def release(self, transfer_id: str) -> None:
        """End that lease. If it has not been offered yet, its `offer` will raise."""
        self._side.release(transfer_id)

    def ticket_for(self, transfer_id: str) -> Ticket:
        """The ticket that an `offer` with this id has, for a scheduler that needs it sooner."""
        return self._side.ticket_for(transfer_id)

    def check(self, transfer_id: str) -> None:
        """Raise what an `offer` with this id would, before any work is spent on it."""
        self._side.check(transfer_id)

    def transfers(self) -> list[dict[str, Any]]:
        return [self._side.describe(lease) for lease in self._side.live.values()]


class Receiver(_Transceiver[Claims]):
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
    ) -> "Receiver":
        """The arguments are `Sender.start`'s. A loopback `host` keeps UCX on loopback too."""
        parts = _Parts[Claims]()
        dial = functools.partial(_dial, parts)
        make_side = functools.partial(Claims, model=model, secret=secret, faults=faults, dial=dial)
        await parts.start(make_side, pool, config or TransceiverConfig(), host, ranks)
        return cls(parts)

    @property
    def stuck(self) -> int:
        """Blocks that could still be written a whole timeout after their link was reset."""
        return self._side.stuck

    def claim(self, ticket: Ticket, request_id: str = "") -> Claim:
        """Connect to the ticket's sender, and keep its lease alive until `pull` or `release`."""
        return self._side.claim(ticket, request_id)

    def release(self, transfer_id: str) -> None:
        for claim in list(self._side.jobs.values()):
            if claim.transfer_id == transfer_id:
                claim.release()

    def transfers(self) -> list[dict[str, Any]]:
        return [self._side.describe(claim) for claim in self._side.jobs.values()]


class _Accepted(Connection):
    def __init__(self, leases: Leases) -> None:
        super().__init__()
        self._leases = leases

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        host, port, *_ = transport.get_extra_info("peername") or ("gone", 0)
        _join(self, self._leases, self._leases.accept(self, f"{host}:{port}"), messages.to_sender)


def _dial(parts: _Parts[Claims], ticket: Ticket) -> Connection:
    connection = Connection()

    async def connect() -> None:
        link = next((link for link in parts.side.links if link.wire is connection), None)
        if link is None:
            return
        _join(connection, parts.side, link, messages.to_receiver)
        try:
            await parts.loop.create_connection(lambda: connection, ticket.host, ticket.port)
        except (OSError, ValueError) as error:
            connection.connection_lost(error)

    task = parts.loop.create_task(connect())
    parts.dialling.add(task)
    task.add_done_callback(parts.dialling.discard)
    return connection


def _join(
    connection: Connection, side: Side[Any], link: Link, parse: Callable[[Any], messages.Message]
) -> None:
    connection.on_frame = lambda frame: side.on_message(link, parse(frame))
    connection.on_lost = lambda cause: side.on_lost(link, cause)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
