"""The TLS contexts of a cluster's member. Each new connection gets the files as they are now."""

import functools
import ipaddress
import logging
import ssl
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

_EVERY_HOSTS_NAMES = {"localhost", "127.0.0.1", "::1"}
_RETRY_SECONDS = 1  # of files that were refused: a new certificate may not be valid yet


class Credentials:
    """What a `tls` section's files held at one moment."""

    def __init__(self, tls: TlsConfig) -> None:
        self.dialling = _load(_Dialling(ssl.PROTOCOL_TLS_CLIENT), tls)
        self.dialling.check_hostname = False  # `_check_name` takes its place
        self.for_members = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tls)
        self.for_members.verify_mode = ssl.CERT_REQUIRED
        self.for_clients = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tls)
        for server in self.for_members, self.for_clients:
            server.num_tickets = 0  # a resumed session would outlive its certificate
        try:
            self.certificate = self.dialling.ours = _meet(self.dialling, self.for_members)
        except ssl.SSLError as error:
            raise ConfigError(
                f"tls: by {tls.ca_file}, {tls.cert_file} is not a member's certificate, valid now "
                f"for both a server and a client: {getattr(error, 'verify_message', error.reason)}"
            ) from None


class _Renewed:
    """Files that cannot be used, as in the middle of a renewal, leave the last good ones in use."""

    def __init__(self, tls: TlsConfig) -> None:
        self._tls, self._lock = tls, threading.Lock()
        self._loaded = self._refused = _versions(tls)
        self._credentials, self._retry_at = Credentials(tls), 0.0

    def current(self) -> Credentials:
        with self._lock:
            found = _versions(self._tls)
            if found != self._loaded and (found != self._refused or monotonic() > self._retry_at):
                try:
                    self._credentials, self._loaded = Credentials(self._tls), found
                    log.info("loaded the renewed %s", self._tls.cert_file)
                except ConfigError as error:
                    if found != self._refused:
                        log.warning("keeping the certificate that was loaded before: %s", error)
                    self._refused, self._retry_at = found, monotonic() + _RETRY_SECONDS
            return self._credentials


_renewed = functools.cache(_Renewed)


def credentials(tls: TlsConfig) -> Credentials:
    """Only a process's first call for these files raises ConfigError."""
    return _renewed(tls).current()


def dialling(tls: TlsConfig | None) -> ssl.SSLContext | None:
    """The context for a new connection to a member, or None without TLS."""
    return credentials(tls).dialling if tls else None


def explain(error: BaseException) -> str:
    """Why a connection failed, with "it" for the peer."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused: {getattr(error, 'verify_message', error.args[-1])}"
    match getattr(error, "reason", None):
        case "WRONG_VERSION_NUMBER" | "RECORD_LAYER_FAILURE" | "HTTP_REQUEST":
            return "it does not speak TLS"
        case "PEER_DID_NOT_RETURN_A_CERTIFICATE":
            return "it has shown no certificate"
        case str(reason) if isinstance(error, ssl.SSLError):
            return f"TLS failed: {reason.lower().replace('_', ' ')}"
    return getattr(error, "strerror", None) or str(error) or "it closed the connection"


@functools.lru_cache(1024)
def log_refusal(host: str, reason: str) -> None:
    """Once, since a peer that is refused tries again and again."""
    log.warning("refused a connection from %s: %s", host, reason)


def _check_name(connection: Any) -> None:
    """A member has the name that was dialled, or one of ours: a pod's address is in no certificate.

    So an authority that also signs for other services does not make them members.
    """
    theirs, ours = connection.getpeercert(), connection.context.ours
    if not ours or theirs == ours:
        return
    host = _canonical(connection.server_hostname)
    if not _names(theirs) & ({host} | (_names(ours) - _EVERY_HOSTS_NAMES)):
        found = ", ".join(sorted(_names(theirs))) or "no name"
        raise ssl.SSLCertVerificationError(
            ssl.SSL_ERROR_SSL, f"it is for {found}, and neither for {host} nor for a name of ours"
        )


class _CheckedObject(ssl.SSLObject):
    def do_handshake(self) -> None:
        super().do_handshake()
        _check_name(self)


class _CheckedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        _check_name(self)


class _Dialling(ssl.SSLContext):
    sslobject_class, sslsocket_class = _CheckedObject, _CheckedSocket
    ours: Any = None  # our own certificate, once `_meet` has read it


def _names(certificate: Any) -> set[str]:
    listed = certificate.get("subjectAltName", ())
    return {_canonical(name) for kind, name in listed if kind in ("DNS", "IP Address", "URI")}


def _canonical(name: str) -> str:
    text = name.strip().removesuffix(".").lower()
    with suppress(ValueError):
        return str(ipaddress.ip_address(text))
    return text


def _load(context: Any, tls: TlsConfig) -> Any:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    files = tls.ca_file
    try:
        context.load_verify_locations(tls.ca_file)
        files = f"{tls.cert_file} with the key {tls.key_file}"
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # or OpenSSL would ask
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        cause = "they do not belong together" if is_mismatch else "give PEM, without a password"
        raise ConfigError(f"tls: cannot load {files}: {cause}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"tls: cannot load {files}: {explain(error)}") from None
    return context


def _meet(client: ssl.SSLContext, server: ssl.SSLContext) -> Any:
    """Shake hands with ourselves, as a peer would, and return our certificate."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)
    for end in 3 * ends:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def _versions(tls: TlsConfig) -> list[tuple[int, int, int]]:
    versions = []
    for file in tls.cert_file, tls.key_file, tls.ca_file:
        with suppress(OSError, ValueError):
            found = Path(file).stat()
            versions.append((found.st_ino, found.st_ctime_ns, found.st_size))
    return versions
