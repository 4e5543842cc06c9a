"""`kvrelay bench transfer`: the hand-off between two processes, beside NIXL and a plain copy."""

import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import track

from kvrelay.bench.transfer.case import SMALLEST_PIECE_KIB, Case, Placement
from kvrelay.bench.transfer.plot import draw
from kvrelay.bench.transfer.processes import measure
from kvrelay.bench.transfer.table import CASE_COLUMNS, Row, table_of
from kvrelay.console.options import AsJson, require_device
from kvrelay.console.plots import check_plot
from kvrelay.console.tables import plain_console
from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import ConfigError

NIXL_TCP_KIB = 16 << 10  # between GPUs over TCP, NIXL would need minutes for more
ONE_SMALL_BLOCK = Case(SMALLEST_PIECE_KIB, SMALLEST_PIECE_KIB, "contiguous", 1)


def _many(help_text: str, default: str) -> Any:
    return typer.Option(min=1, help=f"{help_text} May be repeated.", show_default=default)


def command(
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    total_mib: Annotated[list[int] | None, _many("How many MiB to move in all.", "256")] = None,
    piece_kib: Annotated[
        list[int] | None, _many("The size of a block in KiB.", "32, 256, 4096")
    ] = None,
    transfers: Annotated[list[int] | None, _many("How many transfers run at once.", "1")] = None,
    sweep: Annotated[
        bool, typer.Option(help="Time sizes from 1 MiB to 4 GiB, as 1 transfer and as 16 at once.")
    ] = False,
    mapped: Annotated[
        bool, typer.Option(help="Read the sender's pool directly, and not copies that it packs.")
    ] = True,
    contiguous: Annotated[
        bool, typer.Option(help="Time neighbouring blocks as well as scattered ones.")
    ] = True,
    tcp: Annotated[bool, typer.Option(help="Use TCP, and time bare sockets too.")] = False,
    tls: Annotated[bool, typer.Option(help="Time kvrelay with TLS too.")] = False,
    backend: Annotated[str, typer.Option(help="kvrelay's back end: UCX or NIXL.")] = "UCX",
    verify: Annotated[bool, typer.Option(help="Turn verify_transfers on.")] = False,
    from_claim: Annotated[
        bool, typer.Option(help="Add rows that are timed from the claim, and not from the pull.")
    ] = False,
    busy_sender: Annotated[
        bool, typer.Option(help="Add rows in which another thread keeps the sender's Python busy.")
    ] = False,
    nixl_threads: Annotated[
        int | None,
        typer.Option(min=1, help="Threads for NIXL. Default: one for each core, up to 8."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="How often to time each row.")] = 15,
    plot: Annotated[Path | None, typer.Option(help="Draw the rates into this image.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time the hand-off from the pull to the receipt, beside NIXL and a plain copy."""
    require_device(device)
    from kvrelay.testing.certificates import Authority

    check_plot(plot)
    cases = _cases(
        total_mib or ([1, 16, 512, 1024, 4096] if sweep else [256]),
        piece_kib or [32, 256, 4096],
        transfers or ([1, 16] if sweep else [1]),
    )
    conditions: list[dict[str, Any]] = [{}] + [{"clock": "claim"}] * from_claim
    conditions += [conditions[-1] | {"sender": "busy"}] * busy_sender
    cases = [case for case in cases if contiguous or case.placement == "scattered"]
    cases = [
        case._replace(mapped=mapped, backend=backend, verify=verify, **condition)
        for case in (*cases, ONE_SMALL_BLOCK)
        for condition in conditions
    ]
    threads = nixl_threads or min(8, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory("-kvrelay") as folder:
        files = Authority().issue(Path(folder)) if tls else None
        rows = _rows(cases, device, repeats, threads, tcp, files)
    rows, small = rows[: -len(conditions)], rows[-len(conditions) :]
    if plot:
        draw(rows[:: len(conditions)], plot)
    plain_console(width=160).print(table_of(rows, small))  # a narrower one would cut figures short
    if as_json:
        print(json.dumps({"rows": rows, "small_block_ms": small[0]["kvrelay_ms"], "small": small}))


def _cases(totals: list[int], pieces: list[int], transfers: list[int]) -> list[Case]:
    if any(piece % SMALLEST_PIECE_KIB for piece in pieces):
        raise ConfigError(f"--piece-kib must be a multiple of {SMALLEST_PIECE_KIB}")
    grid = itertools.product([1024 * mib for mib in totals], pieces, get_args(Placement), transfers)
    cases = [case for case in itertools.starmap(Case, grid) if case.pieces >= case.transfers]
    if not cases:
        raise ConfigError("--total-mib is too small to give each transfer a piece")
    return cases


def _rows(
    cases: list[Case], device: str, repeats: int, threads: int, tcp: bool, tls: TlsConfig | None
) -> list[Row]:
    import torch

    from kvrelay.bench.transfer.workload import copy_seconds
    from kvrelay.transfer.transport import nixl
    from kvrelay.transfer.transport.environment import UCX_DEFAULTS

    # NIXL gets the UCX settings that kvrelay would give it.
    settings = {name: value for name, value in UCX_DEFAULTS.items() if name not in os.environ}
    settings |= {"UCX_NET_DEVICES": "lo"} | ({"UCX_TLS": "tcp,cuda_copy"} if tcp else {})

    def run(contestant: str, **changes: Any) -> list[tuple[float, str]]:
        """Each case's GB/s, and how it was moved."""
        timed = [_as_run_by(contestant, case._replace(**changes), is_slow) for case in cases]
        distinct = list(dict.fromkeys(timed))
        timings = measure(contestant, distinct, device, repeats, settings)
        shown = track(timings, contestant, len(distinct), console=console, transient=True)
        found = dict(zip(distinct, shown, strict=True))
        return [(case.nbytes / found[case].seconds / 1e9, found[case].how) for case in timed]

    torch.set_num_threads(1)
    console, is_slow = Console(stderr=True), tcp and device == "cuda"
    absent, has_nixl = [(None, None)] * len(cases), nixl.package() == "nixl_cu13"
    columns: dict[str, Sequence[tuple[float | None, str | None]]] = {
        "kvrelay": (ours := run("ours")),
        "tls": run("ours", tls=tls) if tls else absent,
        "socket": run("sockets", threads=1) if tcp else absent,
        "sockets": run("sockets", threads=threads) if tcp else absent,
        "nixl": run("nixl") if has_nixl else absent,
        "nixl_pool": run("nixl", threads=threads) if has_nixl else absent,
    }
    copies = {size: copy_seconds(size, device, repeats) for size in {c.nbytes for c in cases}}
    return [
        {
            **{key: getattr(case, key) for key in CASE_COLUMNS},
            **{f"{name}_gbps": column[index][0] for name, column in columns.items()},
            "copy_gbps": case.nbytes / copies[case.nbytes] / 1e9,
            "kvrelay_ms": case.nbytes / ours[index][0] / 1e6,
            "transport": ours[index][1],
            "nixl_operation": columns["nixl"][index][1],
            "nixl_threads": threads,
        }
        for index, case in enumerate(cases)
    ]


def _as_run_by(contestant: str, case: Case, is_slow: bool) -> Case:
    """Only kvrelay's clock can start at a claim, so its peers' rows need no second run."""
    if contestant == "nixl" and is_slow:
        most_kib = max(NIXL_TCP_KIB, case.piece_kib * case.transfers)
        case = case._replace(total_kib=min(case.total_kib, most_kib))
    return case if contestant == "ours" else case._replace(clock="pull")
