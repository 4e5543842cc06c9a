"""Options that several commands share."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.core.errors import ConfigError
from kvrelay.loadgen.request import TimeUnit

ConfigFile = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The cluster's YAML file.")
]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="A Hugging Face model's name, or its folder.")
]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Host = Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[
    int | None, typer.Option(min=1, max=65535, metavar="N", help="The HTTP port to listen on.")
]
InsecureBind = Annotated[
    bool,
    typer.Option(
        "--allow-insecure-bind",
        help="Listen beyond loopback without KVRELAY_API_KEY (a worker: KVRELAY_CLUSTER_SECRET).",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="End the output with one line of JSON.")]
BlockTokens = Annotated[
    int | None, typer.Option(min=1, help="Tokens for each hash id. Default: what the trace shows.")
]
TraceUnit = Annotated[
    TimeUnit | None, typer.Option(help="The unit of the trace's times. Default: its format's.")
]


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user set, which override the file."""
    return {key: value for key, value in flags.items() if value is not None and value is not False}


def require_torch() -> None:
    """For the commands that an install of the coordinator alone cannot run."""
    if not find_spec("torch"):
        raise ConfigError("this command needs torch: install all of kvrelay, by `pip install .`")


def require_device(device: str) -> None:
    """The `--device` of a benchmark."""
    require_torch()
    import torch

    if device not in ("cpu", "cuda"):
        raise ConfigError(f"--device is cpu or cuda, not {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("--device cuda: torch finds no CUDA device")
