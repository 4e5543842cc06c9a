"""Reads the tenants' API keys from the environment and from files."""

import logging
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from kvrelay.core.config import ClusterConfig, api_key, cluster_secret
from kvrelay.core.config.tenants import OPERATOR, TenantConfig
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

_KEY = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # a bearer token, by RFC 6750
_MAX_FILE_CHARACTERS = 1 << 16


def key_digest(key: bytes) -> bytes:
    """Keys are looked up by this, so that the time that it takes tells nothing of them."""
    return sha256(key).digest()


def read_keys(config: ClusterConfig) -> dict[bytes, str]:
    """Each key's tenant, by the key's digest. No message quotes a key."""
    owners = {key_digest(key.encode()): OPERATOR for key in (api_key(), cluster_secret()) if key}
    for name, settings in config.tenants.items():
        keys = list(_keys_of(settings, f"tenants.{name}"))
        for key in keys:
            if (owner := owners.setdefault(key_digest(key.encode()), name)) != name:
                other = "KVRELAY_API_KEY or the secret" if owner == OPERATOR else f"tenants.{owner}"
                raise ConfigError(f"tenants.{name} has the same key as {other}")
        if not keys:
            log.warning("tenants.%s has no key, so none of its requests is served", name)
    return owners


def _keys_of(settings: TenantConfig, where: str) -> Iterator[str]:
    for variable in _listed(settings.api_key_env):
        if not (text := os.environ.get(variable, "").strip()):
            # A key that was written here by mistake stays out of the log.
            named = variable if re.fullmatch("[A-Z_][A-Z0-9_]*", variable) else "its variable"
            raise ConfigError(f"{where}.api_key_env: {named} is not set")
        yield from _keys_in(text, f"{where}.api_key_env: {variable}")
    for path in _listed(settings.api_key_file):
        source = f"{where}.api_key_file: {path}"
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_FILE_CHARACTERS)
        except OSError as error:
            raise ConfigError(f"{source} cannot be read: {error.strerror}") from None
        except ValueError:
            raise ConfigError(f"{source} is not UTF-8 text") from None
        if len(text) == _MAX_FILE_CHARACTERS:
            raise ConfigError(f"{source} is too long for a file of keys")
        yield from _keys_in(text, source)


def _keys_in(text: str, source: str) -> Iterator[str]:
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if _KEY.fullmatch(line):
            yield line
        elif line and not line.startswith("#"):
            raise ConfigError(
                f"{source}, line {number}, is not a key: write one key on each line, without "
                "quotes, and of letters, digits and -._~+/ alone"
            )


def _listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []
