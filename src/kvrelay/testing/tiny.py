"""Tiny models for clusters: made once, and in a fork, so that the caller need not import torch."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.core.errors import ConfigError
from kvrelay.launch import launcher
from kvrelay.testing.models import tiny_model


def default_model(**variation: Any) -> Path:
    """The folder of the model that a `Cluster` serves, or of a `variation` as for `tiny_model`."""
    return Path(_made(msgspec.json.encode(variation, order="sorted").decode()).name) / "tiny"


@functools.cache
def _made(variation: str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory("-kvrelay")
    with tempfile.TemporaryFile("w+") as log:
        arguments = f"{folder.name}/tiny", variation
        maker = launcher.fork(f"{__name__}:_make", *arguments, env=os.environ, output=log.fileno())
        if maker.wait():
            log.seek(0)
            raise ConfigError(f"cannot make the test model:\n{log.read()}")
    return folder


def _make(folder: str, variation: str) -> None:
    tiny_model(folder, **msgspec.json.decode(variation))
