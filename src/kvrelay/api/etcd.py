"""Membership in etcd, through its JSON gateway: workers register, and coordinators watch."""

import asyncio
import base64
import contextlib
import logging
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from kvrelay.core.config import MembershipConfig, Role

log = logging.getLogger(__name__)

Members = set[tuple[Role, str]]  # role and host:port

_FAILURES = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, KeyError)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+:[0-9a-fA-F]*\]):\d{1,5}", re.ASCII)
_CALL_SECONDS = 2
_RETRY_SECONDS = 0.5


class _Etcd:
    """`etcd://a:2379,b:2379` names several servers, and a failure moves on to the next."""

    def __init__(self, config: MembershipConfig, session: aiohttp.ClientSession) -> None:
        servers = config.cluster_uri.removeprefix("etcd://").rstrip("/").split(",")
        self._servers = [s if _HOST_AND_PORT.fullmatch(s) else f"{s}:2379" for s in servers]
        self._session = session
        self._reachable = True
        self.prefix = f"/kvrelay/{config.cluster_name}/workers/"

    def post(self, path: str, body: object, timeout: aiohttp.ClientTimeout) -> Any:
        url = f"http://{self._servers[0]}/v3/{path}"
        return self._session.post(url, json=body, timeout=timeout, raise_for_status=True)

    async def call(self, path: str, **body: object) -> Any:
        async with self.post(path, body, aiohttp.ClientTimeout(_CALL_SECONDS)) as response:
            reply = msgspec.json.decode(await response.read())
        if not self._reachable:
            log.info("etcd is back")
        self._reachable = True
        return reply

    async def back_off(self, error: Exception) -> None:
        if self._reachable:
            cause = str(error) or type(error).__name__
            log.warning(
                "etcd at %s is unreachable, and serving goes on: %s", self._servers[0], cause
            )
        self._reachable = False
        self._servers.append(self._servers.pop(0))
        await asyncio.sleep(_RETRY_SECONDS)


async def stay_registered(config: MembershipConfig, role: Role, url: str) -> None:
    """Keep a worker's `host:port` in etcd until cancelled, whatever becomes of etcd meanwhile."""
    interval = min(config.heartbeat_interval_sec, config.inactive_timeout_sec / 2)
    async with aiohttp.ClientSession() as session:
        etcd, lease = _Etcd(config, session), None
        key = _base64(f"{etcd.prefix}{role}/{url}")
        try:
            while True:
                try:
                    if not (lease and await _renew(etcd, lease)):
                        granted = await etcd.call("lease/grant", TTL=config.inactive_timeout_sec)
                        await etcd.call("kv/put", key=key, lease=granted["ID"])
                        lease = granted["ID"]
                    await asyncio.sleep(interval)
                except _FAILURES as error:
                    await etcd.back_off(error)
        finally:
            if lease:
                with contextlib.suppress(*_FAILURES):
                    await etcd.call("lease/revoke", ID=lease)


async def _renew(etcd: _Etcd, lease: str) -> bool:
    return "TTL" in (await etcd.call("lease/keepalive", ID=lease))["result"]


async def watch_members(config: MembershipConfig, report: Callable[[Members | None], None]) -> None:
    """Report all members after each change, and None while etcd is unreachable, until cancelled."""
    # A watch on a frozen server is as silent as a quiet one, so a long silence starts over.
    patience = aiohttp.ClientTimeout(connect=_CALL_SECONDS, sock_read=config.inactive_timeout_sec)
    async with aiohttp.ClientSession() as session:
        etcd = _Etcd(config, session)
        keys = {"key": _base64(etcd.prefix), "range_end": _base64(etcd.prefix[:-1] + "0")}
        while True:
            try:
                listing = await etcd.call("kv/range", **keys)
                report(_members(listing, etcd.prefix))
                since = {"start_revision": int(listing["header"]["revision"]) + 1}
                with contextlib.suppress(aiohttp.SocketTimeoutError):
                    async with etcd.post(
                        "watch", {"create_request": keys | since}, patience
                    ) as watch:
                        await watch.content.readline()  # says that the watch is set
                        await watch.content.readany()
            except _FAILURES as error:
                report(None)
                await etcd.back_off(error)


def _members(listing: Any, prefix: str) -> Members:
    members: Members = set()
    for entry in listing.get("kvs", ()):
        key = base64.b64decode(entry["key"]).decode(errors="replace")
        role, _, url = key.removeprefix(prefix).partition("/")
        if role in ("ctx", "gen") and _is_address(url):
            members.add(("ctx" if role == "ctx" else "gen", url))
    return members


def _is_address(url: str) -> bool:
    try:
        return bool(_HOST_AND_PORT.fullmatch(url) and urlsplit(f"//{url}").port)
    except ValueError:
        return False


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
