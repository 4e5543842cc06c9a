"""`kvrelay doctor`: whether this host, and a configuration, can hand KV off at full speed."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.doctor.findings import Finding
from kvrelay.cli.options import ConfigFile

if TYPE_CHECKING:
    from rich.console import Console

__all__ = ["doctor"]

_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "problem": "bold red"}


def doctor(
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Check this host, and a configuration file, and say how to mend what is wrong.

    Moves KV between two processes, so run it where the workers run, with their environment.
    Exits with 1 if it finds a problem.
    """
    from rich.console import Console

    console, findings = Console(markup=False, highlight=False, emoji=False, quiet=as_json), []
    with console.status("checking"):
        for finding in _examine(config):
            findings.append(finding)
            _show(console, finding)
    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        print(json.dumps({"problems": problems, "findings": [f._asdict() for f in findings]}))
    console.print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
    raise typer.Exit(1 if problems else 0)


def _examine(file: Path | None) -> Iterator[Finding]:
    from kvrelay.cli.doctor import host, settings, transport

    environment = dict(os.environ)  # the user's own, before kvrelay adds its defaults
    yield from host.versions()
    if file:
        yield from settings.check(file)
    if broken := host.broken_import():
        yield broken
        return
    devices = yield from host.gpus()
    yield host.rdma()
    yield from host.load()
    for device in devices:
        yield transport.try_out(device, environment)
    yield from host.container()


def _show(console: "Console", finding: Finding) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    row = Table.grid(Column(width=9), Column(width=14), Column(overflow="fold"))
    row.add_row(Text(finding.level, _STYLES[finding.level]), finding.subject, Text(finding.text))
    for mend in finding.mends:
        row.add_row("", "", Text(f"→ {mend}"))
    console.print(row)
