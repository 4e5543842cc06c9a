"""CUDA's driver, through cuda-bindings. Kernels and transports share it, and it needs no torch."""

import functools
from typing import Any

from kvrelay.core.errors import ConfigError


@functools.cache
def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ConfigError("a GPU needs cuda-bindings: install kvrelay's `cuda` extra") from None
    return driver


def checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    """A call's results, without its status. A failure raises RuntimeError, as it does in torch."""
    if status := answer[0]:
        _, text = driver().cuGetErrorString(status)
        raise RuntimeError(f"CUDA error: {text.decode() if text else status.name}")
    return answer[1:]
