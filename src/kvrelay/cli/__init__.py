"""The `kvrelay` command. It imports only the subcommand that is run, or all to list them."""

import io
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from kvrelay import __version__
from kvrelay.core.errors import KVRelayError

# Each command's function. Its module imports torch and the like only when that is called.
_SERVERS = {
    "up": "cli.up:up",
    "ctx": "cli.servers:ctx",
    "gen": "cli.servers:gen",
    "coordinator": "cli.servers:coordinator",
    "drain": "cli.workers:drain",
    "reset-cache": "cli.workers:reset_cache",
}
_CHECKS = {
    "plan": "cli.plan:plan",
    "status": "cli.status.command:status",
    "doctor": "cli.doctor:doctor",
    "demo": "cli.demo:demo",
    "chaos": "cli.chaos:chaos",
}
_BENCHMARKS = {
    "transfer": "bench.transfer:command",
    "kernels": "bench.kernels:command",
    "decode": "bench.decode:command",
    "serve": "bench.serve.command:command",
    "latency": "bench.latency.command:command",
    "drain": "bench.latency.drain:command",
    "router": "bench.router.command:command",
    "roles": "bench.roles:command",
    "index": "bench.index:command",
    "coordinator": "bench.coordinator:command",
    "tenants": "bench.tenants:command",
}


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """With the commands that it takes to run `arguments`."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    bench = typer.Typer(no_args_is_help=True, help="Measure a part of kvrelay beside its peers.")
    app.add_typer(bench, name="bench", rich_help_panel="Check")
    if "bench" in arguments[:1]:
        for name, command in _load(_BENCHMARKS, arguments[1:]).items():
            bench.command(name)(command)
    else:
        for name, command in _load(_SERVERS | _CHECKS, arguments).items():
            app.command(name, rich_help_panel="Serve" if name in _SERVERS else "Check")(command)
    return app


def _load(commands: Mapping[str, str], arguments: Sequence[str]) -> dict[str, Any]:
    names = [name for name in arguments[:1] if name in commands] or commands
    return {name: pkgutil.resolve_name(f"kvrelay.{commands[name]}") for name in names}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve a language model with prefill and decode on different workers.

    A ctx worker prefills each prompt, a gen worker decodes the answer, and a coordinator pairs
    them behind an OpenAI endpoint.

    Start with `kvrelay demo`, or with `kvrelay up` to serve on port 8000.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's text may not fit the terminal's codec
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        make_app(arguments)(arguments, prog_name="kvrelay")
    except KVRelayError as error:
        print(f"kvrelay: error: {error}", file=sys.stderr)
        sys.exit(1)
