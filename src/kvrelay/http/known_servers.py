"""Which certificates a command or a test uses for each server that it calls."""

import functools
import os
import ssl
from collections.abc import Iterable
from urllib.parse import urlsplit

from kvrelay.core.config import TlsConfig, load_config
from kvrelay.core.tls import dialling

_known: dict[str, TlsConfig | None] = {}  # by host and port


def call_as_member(urls: Iterable[str], tls: TlsConfig | None) -> None:
    """From now on, whatever part of this process calls those servers does so with these files."""
    _known.update((urlsplit(url).netloc, tls) for url in urls)


def tls_for(url: str) -> TlsConfig | None:
    """None if this process is only a client there, which trusts the system's authorities."""
    scheme, address, *_ = urlsplit(url)
    if scheme != "https":
        return None
    return _known.get(address) or _tls_in(os.environ.get("KVRELAY_CLUSTER_FILE") or None)


def context_for(url: str) -> ssl.SSLContext | None:
    return dialling(tls_for(url))


@functools.cache
def _tls_in(file: str | None) -> TlsConfig | None:
    return load_config(file).tls
