"""kvrelay's hand-off as a vLLM KV connector. docs/vllm.md shows how to load it.

Only `connector`, `offloading`, `outputs` and `watch` import vLLM. The rest is tested without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrelay.integrations.vllm.connector import KVRelayConnector

# The names that vLLM may look up here, and the module of each.
_CONNECTORS = {
    "KVRelayConnector": "connector",
    "OffloadingConnector": "offloading",
    "SimpleCPUOffloadConnector": "offloading",
    "LMCacheMPConnector": "offloading",
}
__all__ = ["KVRelayConnector"]


def __getattr__(name: str) -> object:
    if name not in _CONNECTORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_CONNECTORS[name]}"), name)
