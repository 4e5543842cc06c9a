"""Finds the workers' addresses: in the file's `urls`, behind DNS names, or in etcd."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvrelay.core.config import ROLES, ClusterConfig, Role
from kvrelay.core.config.schema import DNS
from kvrelay.discovery.etcd import Listing, watch_members
from kvrelay.http.sockets import address

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 5

# Takes all the workers that are listed now, and those that someone has taken out on purpose. A
# worker that is in neither may only have been lost by etcd or by DNS.
Report = Callable[[Listing, set[tuple[Role, str]]], None]


class _Entry(NamedTuple):
    """One item of a section's `urls`."""

    role: Role
    url: str
    admin_url: str | None


class Discovery:
    def __init__(self, config: ClusterConfig, report: Report) -> None:
        self.problems: list[str] = []  # why new workers may not be seen
        self.etcd_reachable: bool | None = False if config.disagg_cluster else None
        self._config = config
        self._report = report
        self._entries = list(_entries(config))
        self._found: dict[_Entry, Listing] = {}  # each one's last good answer
        self._reloaded = asyncio.Event()

    def reload(self, config: ClusterConfig) -> None:
        """Take `urls` and `admin_urls` from `config`."""
        self._entries = list(_entries(config))
        self._reloaded.set()

    async def run(self) -> None:
        """Report each change, until cancelled."""
        if membership := self._config.disagg_cluster:
            await watch_members(membership, self._hear_from_etcd, self._lose_etcd)
        while True:
            self._reloaded.clear()
            await self._look_up()
            has_names = any(entry.url.startswith(DNS) for entry in self._entries)
            interval = self._config.dns_refresh_ms / 1000 if has_names else None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reloaded.wait(), interval)

    def _hear_from_etcd(self, listing: Listing) -> None:
        self.etcd_reachable, self.problems = True, []
        self._report(dict(sorted(listing.items())), set())

    def _lose_etcd(self, problem: str) -> None:
        self.etcd_reachable, self.problems = False, [problem]

    async def _look_up(self) -> None:
        entries, before = self._entries, self._found
        answers = await asyncio.gather(*map(_expand, entries))
        listing: Listing = {}
        self._found, problems = {}, []
        for entry, answer in zip(entries, answers, strict=True):
            if isinstance(answer, str):
                problems.append(answer)
                self._found[entry] = before.get(entry, {})
            else:
                self._found[entry] = answer
                listing |= answer
        for problem in set(problems).difference(self.problems):
            log.warning("%s", problem)
        self.problems = problems
        self._report(listing, _workers(before) - _workers(self._found))


def _entries(config: ClusterConfig) -> Iterator[_Entry]:
    for role in ROLES:
        section = config.section(role)
        for at, url in enumerate(section.urls):
            yield _Entry(role, url, section.admin_urls[at] if section.admin_urls else None)


def _workers(found: dict[_Entry, Listing]) -> set[tuple[Role, str]]:
    return {worker for listing in found.values() for worker in listing}


async def _expand(entry: _Entry) -> Listing | str:
    """The workers that it stands for, or why they are not known."""
    if not entry.url.startswith(DNS):
        return {(entry.role, entry.url): entry.admin_url}
    name, _, port = entry.url.removeprefix(DNS).rpartition(":")
    try:
        hosts = await asyncio.wait_for(_resolve(name), _LOOKUP_SECONDS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "DNS does not answer"
        return f"the name {name} of the {entry.role} workers has no address: {cause}"
    admin_port = entry.admin_url and int(entry.admin_url.rpartition(":")[2])
    return {
        (entry.role, address(host, int(port))): address(host, admin_port) if admin_port else None
        for host in hosts
    }


async def _resolve(name: str) -> list[str]:
    """IPv4 alone if the name has both kinds, or each worker would be counted twice."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    first = min(family for family, *_ in found)
    return sorted({str(place[0]) for family, *_, place in found if family == first})
