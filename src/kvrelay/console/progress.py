"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(first_status: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call, with a status, for each of `total` steps."""
    console = Console(stderr=True, markup=False, highlight=False)
    status_column = TextColumn("{task.description}", markup=False)
    columns = status_column, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(first_status, total=total)
    last_line = time.monotonic()

    def advance(status: str) -> None:
        nonlocal last_line
        bar.update(task, description=status, advance=1)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.print(f"{bar.tasks[0].completed:.0f}/{total}: {status}")

    if bar.disable:
        console.print(first_status)
    with bar:
        yield advance
