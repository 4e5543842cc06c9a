"""`kvrelay doctor`: whether this host, and a configuration, can hand KV off at full speed."""

import asyncio
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.doctor.findings import Finding
from kvrelay.console.options import ConfigFile, InsecureBind, require_torch
from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError

if TYPE_CHECKING:
    from rich.console import Console


_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "problem": "bold red"}


def doctor(
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    listen: Annotated[
        bool, typer.Option("--listen", help="Wait for another host to run this with --peer.")
    ] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "0.0.0.0",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8190,
    allow_insecure_bind: InsecureBind = False,
    peer: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Measure the link from a host that runs --listen."),
    ] = None,
) -> None:
    """Check this host, and a configuration file, and say how to mend what is wrong.

    It moves KV between two processes, so run it where the workers run, with their environment.
    To measure the link between two hosts, give one `--listen` and the other `--peer`.
    Exits with 1 if it finds a problem.
    """
    from rich.console import Console

    console, findings = Console(markup=False, highlight=False, emoji=False, quiet=as_json), []
    if listen and peer:
        raise ConfigError("give --listen on one host, and --peer on the other")
    if listen or peer:
        require_torch()
    if listen:
        _listen(config, host, port, allow_insecure_bind)
        return
    with console.status("checking"):
        for finding in _examine_link(config, peer) if peer else _examine(config):
            findings.append(finding)
            _show(console, finding)
    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        print(json.dumps({"problems": problems, "findings": [f._asdict() for f in findings]}))
    console.print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
    raise typer.Exit(1 if problems else 0)


def _examine(file: Path | None) -> Iterator[Finding]:
    from kvrelay.cli.doctor import host, settings

    environment = dict(os.environ)  # the user's own, before kvrelay adds its defaults
    yield from host.versions()
    if file:
        yield from settings.check(file)
    if obstacle := host.broken_import():
        yield obstacle
        return

    from kvrelay.cli.doctor import fabric, transport

    devices = yield from host.gpus()
    yield from fabric.check()
    yield from host.load()
    for device in devices:
        yield transport.try_out(device, environment)
    yield from host.container()


def _listen(file: Path | None, host: str, port: int, allow_insecure_bind: bool) -> None:
    from kvrelay.cli.doctor import link

    ctx = load_config(file).context_servers
    ctx.allow_insecure_bind |= allow_insecure_bind
    asyncio.run(link.listen(host, port, ctx, functools.partial(print, flush=True)))


def _examine_link(file: Path | None, peer: str) -> Iterator[Finding]:
    host, _, port = peer.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"--peer takes HOST:PORT, not {peer!r}")

    from kvrelay.cli.doctor import fabric, link

    gen = load_config(file).generation_servers
    yield from fabric.check()
    yield asyncio.run(link.measure(host.strip("[]"), int(port), gen))


def _show(console: "Console", finding: Finding) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    row = Table.grid(Column(width=9), Column(width=14), Column(overflow="fold"))
    row.add_row(Text(finding.level, _STYLES[finding.level]), finding.subject, Text(finding.text))
    for mend in finding.mends:
        row.add_row("", "", Text(f"→ {mend}"))
    console.print(row)
