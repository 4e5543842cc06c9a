"""Membership in etcd, through its JSON gateway: workers register, and coordinators watch."""

import asyncio
import base64
import contextlib
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from kvrelay.core.config import MembershipConfig, Role
from kvrelay.core.config.schema import etcd_password
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

# Each worker's role and host:port, with the host:port of its side port if it has one.
Listing = dict[tuple[Role, str], str | None]


class _Refusal(Exception):
    """etcd answered, but not with what was asked for."""


_FAILURES = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, KeyError, _Refusal)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+:[0-9a-fA-F]*\]):\d{1,5}", re.ASCII)
_CALL_TIMEOUT = aiohttp.ClientTimeout(2)
_RETRY_SECONDS = 0.5
_NO_GATEWAY = (
    "has its JSON gateway off, as etcd 3.4 has when it is started from a config file: "
    "add `enable-grpc-gateway: true` to that file"
)
_COMMON_NAME = (
    "refuses a client certificate that has a CommonName, as its JSON gateway does while passwords "
    "are on: give cert_file a certificate whose subject has no CN, and log in with username"
)


def check_credentials(config: MembershipConfig) -> None:
    """Call it at start-up, since no retry can mend a missing file or password."""
    _tls_context(config)
    if config.username and not etcd_password():
        raise ConfigError("disagg_cluster has a username: set KVRELAY_ETCD_PASSWORD too")


def _tls_context(config: MembershipConfig) -> ssl.SSLContext | None:
    if not config.uses_tls:
        return None
    files = f"ca_file {config.ca_file}"
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
        if config.cert_file:
            files = f"cert_file {config.cert_file} and key_file {config.key_file}"
            context.load_cert_chain(config.cert_file, config.key_file, password="")
    except OSError as error:
        raise ConfigError(f"disagg_cluster: cannot load {files}: {error.strerror}") from None
    return context


class _Etcd:
    """`etcd://a:2379,b:2379` names several servers, and a failure moves on to the next."""

    def __init__(self, config: MembershipConfig, session: aiohttp.ClientSession) -> None:
        servers = config.cluster_uri.partition("://")[2].rstrip("/").split(",")
        self._servers = [s if _HOST_AND_PORT.fullmatch(s) else f"{s}:2379" for s in servers]
        self._config = config
        self._session = session
        self._tls = _tls_context(config)
        self._headers: dict[str, str] = {}
        self._logged: set[str] = set()  # the problems since it last answered
        self.prefix = f"/kvrelay/{config.cluster_name}/workers/"

    @contextlib.asynccontextmanager
    async def post(
        self, path: str, body: object, timeout: aiohttp.ClientTimeout = _CALL_TIMEOUT
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.post(
            f"{'https' if self._tls else 'http'}://{self._servers[0]}/v3/{path}",
            json=body,
            headers=self._headers,
            timeout=timeout,
            ssl=self._tls or True,
            allow_redirects=False,  # the password is for this server alone
        ) as response:
            if response.status != 200:
                raise _Refusal(await _reason(response))
            yield response

    async def call(self, path: str, **body: object) -> Any:
        if self._headers:
            with contextlib.suppress(_Refusal):  # a token expires, and a restart voids it
                return await self._exchange(path, body)
        if name := self._config.username:
            self._headers = {}
            login = await self._exchange(
                "auth/authenticate", {"name": name, "password": etcd_password()}
            )
            self._headers = {"Authorization": login["token"]}
        return await self._exchange(path, body)

    def note_success(self) -> None:
        if self._logged:
            log.info("etcd is back")
            self._logged.clear()

    def note_failure(self, error: Exception) -> str:
        """Turn to the next server, and return what was wrong with this one."""
        server = self._servers.pop(0)
        self._servers.append(server)
        problem = f"etcd at {server} {self._explain(error)}"
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s", problem)
        return problem

    async def _exchange(self, path: str, body: object) -> Any:
        async with self.post(path, body) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    def _explain(self, error: Exception) -> str:
        match error:
            case _Refusal():
                return str(error)
            case aiohttp.ClientConnectorCertificateError():
                return f"has a certificate that is not trusted: {error.certificate_error}"
            case aiohttp.ClientConnectorError() if not isinstance(error, aiohttp.ClientSSLError):
                return f"is unreachable: {error.strerror}"
            case TimeoutError():
                return "is unreachable: it does not answer in time"
        hint = "is TLS off there, or a cert_file needed" if self._tls else "does it need etcds://"
        return f"broke off ({hint}?): {str(error) or type(error).__name__}"


async def _reason(response: aiohttp.ClientResponse) -> str:
    if response.status == 404 and response.content_type != "application/json":
        return _NO_GATEWAY
    text = (await response.content.read(1000)).decode(errors="replace")
    if text.startswith("CommonName of client"):
        return _COMMON_NAME
    with contextlib.suppress(msgspec.DecodeError, KeyError):
        text = msgspec.json.decode(text, type=dict[str, Any])["message"]
    return f"refuses with {response.status}: {str(text).strip()}"


async def stay_registered(
    config: MembershipConfig, role: Role, url: str, admin_url: str | None = None
) -> None:
    """Keep a worker's `host:port` in etcd until cancelled, whatever becomes of etcd meanwhile."""
    interval = min(config.heartbeat_interval_sec, config.inactive_timeout_sec / 2)
    async with aiohttp.ClientSession() as session:
        etcd, lease = _Etcd(config, session), None
        entry = {"key": _base64(f"{etcd.prefix}{role}/{url}"), "value": _base64(admin_url or "")}
        try:
            while True:
                try:
                    if not (lease and await _renew(etcd, lease)):
                        granted = await etcd.call("lease/grant", TTL=config.inactive_timeout_sec)
                        await etcd.call("kv/put", **entry, lease=granted["ID"])
                        lease = granted["ID"]
                    etcd.note_success()
                    await asyncio.sleep(interval)
                except _FAILURES as error:
                    etcd.note_failure(error)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if lease:
                with contextlib.suppress(*_FAILURES):
                    await etcd.call("lease/revoke", ID=lease)


async def _renew(etcd: _Etcd, lease: str) -> bool:
    return "TTL" in (await etcd.call("lease/keepalive", ID=lease))["result"]


async def watch_members(
    config: MembershipConfig, report: Callable[[Listing], None], complain: Callable[[str], None]
) -> None:
    """Report all members after each change, and complain of each failure, until cancelled."""
    # A watch on a frozen server is as silent as a quiet one, so a long silence starts over.
    patience = aiohttp.ClientTimeout(
        connect=_CALL_TIMEOUT.total, sock_read=config.inactive_timeout_sec
    )
    async with aiohttp.ClientSession() as session:
        etcd = _Etcd(config, session)
        keys = {"key": _base64(etcd.prefix), "range_end": _base64(etcd.prefix[:-1] + "0")}
        while True:
            try:
                found = await etcd.call("kv/range", **keys)
                etcd.note_success()
                report(_listing(found, etcd.prefix))
                since = {"start_revision": int(found["header"]["revision"]) + 1}
                with contextlib.suppress(aiohttp.SocketTimeoutError):
                    async with etcd.post(
                        "watch", {"create_request": keys | since}, patience
                    ) as watch:
                        await watch.content.readline()  # says that the watch is set
                        await watch.content.readany()
            except _FAILURES as error:
                complain(etcd.note_failure(error))
                await asyncio.sleep(_RETRY_SECONDS)


def _listing(found: Any, prefix: str) -> Listing:
    listing: Listing = {}
    for entry in found.get("kvs", ()):
        role, _, url = _text(entry["key"]).removeprefix(prefix).partition("/")
        admin_url = _text(entry.get("value", ""))
        if role in ("ctx", "gen") and _is_address(url):
            key: tuple[Role, str] = "ctx" if role == "ctx" else "gen", url
            listing[key] = admin_url if _is_address(admin_url) else None
    return listing


def _is_address(url: str) -> bool:
    try:
        return bool(_HOST_AND_PORT.fullmatch(url) and urlsplit(f"//{url}").port)
    except ValueError:
        return False


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _text(encoded: str) -> str:
    return base64.b64decode(encoded).decode(errors="replace")
