"""kvrelay's hand-off as a vLLM KV connector. docs/vllm.md shows how to load it.

Only `connector` imports vLLM, so the rest runs, and is tested, without it.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrelay.integrations.vllm.connector import KVRelayConnector

__all__ = ["KVRelayConnector"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrelay.integrations.vllm.connector import KVRelayConnector

    return KVRelayConnector
