"""`kvrelay bench`: the `command` of each module in kvrelay.bench."""

import importlib

import typer

bench = typer.Typer(no_args_is_help=True, help="Measure a part of kvrelay beside its peers.")


def mount_benchmarks() -> None:
    for name in ("transfer", "kernels", "decode", "serve", "router", "index", "coordinator"):
        bench.command(name)(importlib.import_module(f"kvrelay.bench.{name}").command)
