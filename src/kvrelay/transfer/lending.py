"""The sender with which a gen, which otherwise only receives, lends its cached prefixes."""

import contextlib
from typing import Any

from msgspec.structs import replace

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.errors import ConfigError
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.transceiver import Sender


async def start_lending_sender(pool: Pool, *, config: TransceiverConfig, **options: Any) -> Sender:
    """`Sender.start` on a free port of `ucx_port_range`, as a ctx here may need `control_port`."""
    config = replace(config, control_port=0)
    first, last = map(int, (config.ucx_port_range or "0-0").split("-"))
    for port in range(first, last):
        with contextlib.suppress(ConfigError):
            return await Sender.start(pool, config=config, port=port, **options)
    return await Sender.start(pool, config=config, port=last, **options)
