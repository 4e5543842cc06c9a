"""The `--plot` of a command. matplotlib is an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvrelay.core.errors import ConfigError


def check_plot(path: Path | None) -> None:
    """Call it before the slow work whose result is to be drawn."""
    if path and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install '.[plot]'")
    if path and not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no such folder")


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """A figure of that many inches, which is saved at the end."""
    from matplotlib.figure import Figure

    yield (figure := Figure(figsize=(width, height), layout="constrained"))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
