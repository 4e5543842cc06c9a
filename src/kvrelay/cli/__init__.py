"""The `kvrelay` command. Each command imports what it needs when it runs, so --help is quick."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvrelay import __version__
from kvrelay.cli import chaos, demo, doctor, plan, servers, status, up
from kvrelay.cli.bench import bench, mount_benchmarks
from kvrelay.core.errors import KVRelayError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (up.up, servers.ctx, servers.gen, servers.coordinator):
    app.command(rich_help_panel="Serve")(command)
for check in (plan.plan, status.status, doctor.doctor, demo.demo, chaos.chaos):
    app.command(rich_help_panel="Check")(check)
app.add_typer(bench, name="bench", rich_help_panel="Check")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {__version__}")
        raise typer.Exit


@app.callback()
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
    if "bench" in arguments:  # a server has no use for their imports
        mount_benchmarks()
    try:
        app(arguments, prog_name="kvrelay")
    except KVRelayError as error:
        print(f"kvrelay: error: {error}", file=sys.stderr)
        sys.exit(1)
