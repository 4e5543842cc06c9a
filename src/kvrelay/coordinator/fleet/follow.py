"""Keeps a member's state, load, models and index up to date."""

import asyncio
import sys
from contextlib import closing, suppress
from time import monotonic
from typing import NoReturn

from msgspec.structs import replace

from kvrelay.coordinator.fleet.members import Member, NotServing, check_status
from kvrelay.coordinator.routing.index.feed import EventFeed
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import HEARTBEAT_SECONDS, WorkerStatus
from kvrelay.core.tasks import first_of
from kvrelay.http.client import CannotConnect, Disconnected, OutOfSockets

_RECONNECT_SECONDS = 0.2
_WARM_SECONDS = 2  # under the time for which an idle connection is kept
_MODELS_SECONDS = 2  # between readings of /v1/models. An unknown name brings one forward


async def follow(member: Member) -> None:
    """Until cancelled."""
    while True:
        heard = member.status
        error = await _stay_connected(member)
        if isinstance(error, Disconnected) and member.status is not heard:
            # Only a connection may have ended. If the worker has, connecting says so at once.
            await asyncio.sleep(0.01)
            continue
        member.lose(error)
        if isinstance(error, CannotConnect | NotServing):
            # A server may keep the connections of a stopped engine open, with nothing to come.
            member.client.abort(f"{member.client.name} has stopped")
        await asyncio.sleep(_RECONNECT_SECONDS)


async def _stay_connected(member: Member) -> KVRelayError:
    """Returns what has ended it."""
    try:
        await _first_contact(member)
        watches = [_follow_events] if member.admin_url else []
        if member.admin_url != member.url:
            await member.get(member.client, "/health")
            watches.append(_poll_server)
        elif member.client.tls:
            watches.append(_keep_warm)
        # A TaskGroup would lose a cancellation that comes together with a watch's error.
        await first_of(*(watch(member) for watch in watches))
    except KVRelayError as error:
        return error


async def _first_contact(member: Member) -> None:
    try:
        await member.read_models(since=monotonic())
    except Disconnected as error:
        # Another project's server hangs up on a caller without TLS, where its node says why.
        if type(error) is Disconnected and member.admin_url not in (None, member.url):
            with suppress(Disconnected):
                await member.get(member.admin, "/live")
        raise


async def _follow_events(member: Member) -> NoReturn:
    while True:
        await _read_events(member)
        await asyncio.sleep(_RECONNECT_SECONDS)


async def _read_events(member: Member) -> None:
    """Until the index needs a new snapshot."""
    admin, feed = member.admin, EventFeed(member.index)
    with closing(feed), await admin.request("GET", "/events", member.timeout) as stream:
        check_status(admin, "/events", stream.status)
        await admin.fetch("GET", "/live", member.timeout)  # opens the releases' connection
        while not feed.needs_snapshot:
            if not (data := await stream.read()):
                raise Disconnected(f"{admin.name} ended its event stream")
            if status := feed.receive(data):
                member.hear(status, feed.epoch)


async def _keep_warm(member: Member) -> NoReturn:
    """So that a leg which follows a quiet spell waits for no handshake."""
    while True:
        await asyncio.sleep(_WARM_SECONDS)
        with suppress(KVRelayError):  # the event stream tells how the worker is
            await member.get(member.client, "/live")


async def _poll_server(member: Member) -> NoReturn:
    """One that is another process than its node, or that has no node and so tells no more."""
    while True:
        if not member.admin_url:
            member.index.degraded = "admin_urls names no side port"
            known = WorkerStatus(role=member.role, max_queue_size=sys.maxsize, bounds_queue=False)
            member.hear(replace(known, takes_adapters=True), epoch=None)
        await asyncio.sleep(HEARTBEAT_SECONDS)
        with suppress(OutOfSockets):
            await member.get(member.client, "/health")
            await member.read_models(since=monotonic() - _MODELS_SECONDS)
            if "gen" in member.roles and member.state != "unhealthy":
                member.client.note_progress()  # a reply that is not streamed is silent till its end
