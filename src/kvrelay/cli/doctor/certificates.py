"""Checks the files of a `tls` section, and how long they have left."""

import ssl
import time
from collections.abc import Iterator
from typing import Any

from kvrelay.cli.doctor.findings import Finding
from kvrelay.core.config import ROLES, ClusterConfig, TlsConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.tls import Credentials

_DAY = 24 * 3600
_WARNING_SECONDS = 30 * _DAY


def check(config: ClusterConfig) -> Iterator[Finding]:
    for process in config, *map(config.section, ROLES):
        if process.tls:
            yield from _files(process.tls)
    if config.tls and config.disagg_cluster and not config.disagg_cluster.uses_tls:
        text = "etcd is reached in the clear, and it says which workers there are"
        yield Finding("warning", "TLS", text, ("start cluster_uri with etcds://",))


def _files(tls: TlsConfig) -> Iterator[Finding]:
    try:
        loaded = Credentials(tls)
    except ConfigError as error:
        yield Finding("problem", "TLS", str(error).removeprefix("tls: "))
        return
    yield _expiry(tls.cert_file, loaded.certificate)
    for authority in loaded.dialling.get_ca_certs():
        yield _expiry(f"an authority in {tls.ca_file}", authority)


def _expiry(name: str, certificate: Any) -> Finding:
    end = ssl.cert_time_to_seconds(certificate["notAfter"])
    left, day = end - time.time(), time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(end))
    if left > _WARNING_SECONDS:
        return Finding("ok", "TLS", f"{name} is valid until {day}")
    text = f"{name} {'expires' if left > 0 else 'expired'} on {day}"
    return Finding("warning", "TLS", text, ("replace the file: running processes load it",))
