"""The rule for every port: whatever listens beyond loopback needs a credential."""

import ipaddress
import socket

from kvrelay.core.errors import ConfigError


def is_loopback(host: str) -> bool:
    """Whether all the addresses of that name are. A wildcard is not, nor is an unknown name."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def check_bind(host: str, *, is_allowed: bool, credential: str, kind: str = "a secret") -> None:
    """`is_allowed` says that there is such a credential, or that `allow_insecure_bind` is set."""
    if not (is_allowed or is_loopback(host)):
        raise ConfigError(
            f"refusing to listen on {host!r}, beyond loopback, without {kind}: "
            f"set {credential}, or allow_insecure_bind if the network is trusted"
        )


def bearer(key: str | None) -> dict[str, str]:
    """The header that carries a credential."""
    return {"Authorization": f"Bearer {key}"} if key else {}
