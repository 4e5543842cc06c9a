"""Addresses as people write them, and as a client needs them."""

from urllib.parse import urlsplit

from kvrelay.core.errors import ConfigError


def base_url(given: str) -> str:
    """The root of the server that a user names by its address, or by its API's URL."""
    url = server_url(given).rstrip("/")
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give host:port, or an http or https URL")
    except ValueError as error:
        raise ConfigError(f"--url {url}: {error}") from None
    return url.removesuffix("/v1")


def server_url(address: str, *, secure: bool = False) -> str:
    """With a scheme, and without the `#rank` that tells data-parallel siblings apart."""
    server = address.partition("#")[0]
    return server if "://" in server else f"{'https' if secure else 'http'}://{server}"


def port_of(url: str) -> int:
    return int(url.rpartition(":")[2])


def reachable(hostname: str) -> str:
    """How this host dials a server that listens on `hostname`."""
    hostname = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(hostname, hostname)
    return f"[{hostname}]" if ":" in hostname else hostname
