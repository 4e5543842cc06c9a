"""Joins vLLM's tensor-parallel ranks to rank 0, each by a socket of its own."""

import socket
import tempfile
from collections.abc import Callable

from kvrelay.core.errors import ConfigError

_JOIN_SECONDS = 120


def join_ranks(rank: int, ranks: int, broadcast: Callable[[str], str]) -> list[socket.socket]:
    """Every rank calls it. Rank 0 gets the others' sockets in order, and they get its."""
    if ranks == 1:
        return []
    try:
        return [_dial(rank, broadcast(""))] if rank else _accept(ranks - 1, broadcast)
    except OSError as error:
        raise ConfigError(f"all ranks must be on one host, and could not meet: {error}") from None


def _dial(rank: int, path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    connection.sendall(bytes([rank]))
    return connection


def _accept(count: int, broadcast: Callable[[str], str]) -> list[socket.socket]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/ranks")
        listener.listen(count)
        listener.settimeout(_JOIN_SECONDS)
        broadcast(path)
        connections = [listener.accept()[0] for _ in range(count)]
    return sorted(connections, key=lambda connection: connection.recv(1))
