"""A node's sender and receiver, of which it may lack one."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple, replace

from kvrelay.core.config import Role, cluster_secret
from kvrelay.core.errors import ConfigError
from kvrelay.core.faults import Faults
from kvrelay.core.stats import FailedTransfer, LinkStats, LiveTransfer
from kvrelay.http.sockets import advertised_host
from kvrelay.node.engine import Abilities
from kvrelay.node.ranks import RankSockets
from kvrelay.transfer import Pool, Receiver, Sender
from kvrelay.transfer.protocol.base import Stats


@dataclass
class Transceivers:
    """Its counts and lists are of hand-offs and loans together."""

    sender: Sender | None = None
    receiver: Receiver | None = None

    async def start(
        self, abilities: Abilities, pool: Pool, model: str, ranks: RankSockets, faults: Faults
    ) -> None:
        config = abilities.config
        shared: dict[str, Any] = {"model": model, "secret": cluster_secret(), "faults": faults}
        shared["tls"] = config.tls
        if "ctx" in abilities.sides:
            self.sender = await _start_sender(abilities, pool, ranks=ranks["ctx"], **shared)
        if "gen" in abilities.sides:
            self.receiver = await Receiver.start(
                pool, config=config.cache_transceiver_config, ranks=ranks["gen"], **shared
            )

    async def shutdown(self) -> None:
        await asyncio.gather(*(side.shutdown() for side in self._sides))

    @property
    def epoch(self) -> str:
        """The sender's, if there is one, since peers know a worker by its tickets."""
        return self._sides[0].epoch

    @property
    def stats(self) -> Stats:
        return Stats(*map(sum, zip(*(astuple(side.stats) for side in self._sides), strict=True)))

    @property
    def stuck(self) -> int:
        """Only a receiver's blocks can be written from outside."""
        return self.receiver.stuck if self.receiver else 0

    def transfers(self) -> list[LiveTransfer]:
        return [transfer for side in self._sides for transfer in side.transfers()]

    def failures(self) -> list[FailedTransfer]:
        return [failure for side in self._sides for failure in side.failures()]

    def links(self, side: Role) -> list[LinkStats]:
        transceiver = self.sender if side == "ctx" else self.receiver
        links = transceiver.links() if transceiver else []
        return [{**link, "sends": side == "ctx"} for link in links]

    @property
    def _sides(self) -> list[Sender | Receiver]:
        return [side for side in (self.sender, self.receiver) if side]


async def _start_sender(abilities: Abilities, pool: Pool, **options: Any) -> Sender:
    """A gen leaves `control_port` to a ctx on its host, and takes one of `ucx_port_range`."""
    config, settings = abilities.config, abilities.config.cache_transceiver_config
    if abilities.roles[0] == "gen":
        settings = replace(settings, control_port=0)
    first = last = settings.control_port
    if "gen" in abilities.roles and not settings.control_port and settings.ucx_port_range:
        first, last = map(int, settings.ucx_port_range.split("-"))
    options |= {
        "config": settings,
        "host": config.hostname,
        "advertise": advertised_host(config),
        "allow_insecure_bind": config.allow_insecure_bind,
    }
    for port in range(first, last):
        with contextlib.suppress(ConfigError):
            return await Sender.start(pool, port=port, **options)
    return await Sender.start(pool, port=last, **options)
