"""The `--device` of a benchmark."""

import torch

from kvrelay.core.errors import ConfigError


def require_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise ConfigError(f"--device is cpu or cuda, not {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("--device cuda: torch finds no CUDA device")
