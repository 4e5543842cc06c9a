"""`kvrelay bench`: the `command` of each module in kvrelay.bench."""

import importlib

import typer

from kvrelay.cli.options import require_torch

bench = typer.Typer(
    no_args_is_help=True, help="Measure a part of kvrelay beside its peers.", callback=require_torch
)


def mount_benchmarks() -> None:
    for name in ("transfer", "kernels", "decode", "serve", "router", "index", "coordinator"):
        bench.command(name)(importlib.import_module(f"kvrelay.bench.{name}").command)
