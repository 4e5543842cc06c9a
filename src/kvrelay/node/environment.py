"""A node's settings, inside an engine that has no flag to take them."""

import os
from typing import Any

import msgspec

from kvrelay.core.config import Role, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError


def config_from_environment(role: Role, **defaults: Any) -> WorkerConfig:
    try:
        given = msgspec.json.decode(os.environ.get("KVRELAY_SETTINGS", "{}"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ConfigError(f"KVRELAY_SETTINGS is not a JSON object: {error}") from None
    return load_config(None, defaults | given).section(role)
