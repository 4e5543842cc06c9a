"""`kvrelay bench transfer`: the hand-off between two processes, beside NIXL and a plain copy."""

import importlib.util
import itertools
import json
import os
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from kvrelay.bench.transfer.case import SMALLEST_PIECE_KIB, Case, Placement, Timing
from kvrelay.bench.transfer.processes import measure
from kvrelay.core.errors import ConfigError

ONE_SMALL_BLOCK = Case(SMALLEST_PIECE_KIB, SMALLEST_PIECE_KIB, "contiguous", 1)
Row = dict[str, Any]


def _many(help_text: str, default: str) -> Any:
    return typer.Option(min=1, help=f"{help_text} May be repeated.", show_default=default)


def command(
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    total_mib: Annotated[list[int] | None, _many("Bytes moved in all.", "256")] = None,
    piece_kib: Annotated[list[int] | None, _many("A block's size.", "32, 256, 4096")] = None,
    transfers: Annotated[list[int] | None, _many("Transfers at once.", "1")] = None,
    sweep: Annotated[bool, typer.Option(help="1 MiB to 4 GiB, with 1 and 16 at once.")] = False,
    mapped: Annotated[bool, typer.Option(help="Read directly, or send as between hosts.")] = True,
    nixl_threads: Annotated[
        int | None, typer.Option(min=1, help="In NIXL's pool. Default: the cores, up to 8.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each row.")] = 15,
    plot: Annotated[Path | None, typer.Option(help="Draw the rates into this image.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="End with one JSON object.")] = False,
) -> None:
    """Time the hand-off from Pull to Commit, beside NIXL and one contiguous copy."""
    from kvrelay.bench.devices import require_device

    require_device(device)
    if plot and not (importlib.util.find_spec("matplotlib") and plot.parent.is_dir()):
        raise ConfigError("--plot needs kvrelay's `plot` extra, and a folder that exists")
    cases = _cases(
        total_mib or ([1, 16, 512, 1024, 4096] if sweep else [256]),
        piece_kib or [32, 256, 4096],
        transfers or ([1, 16] if sweep else [1]),
    )
    cases = [case._replace(mapped=mapped) for case in (*cases, ONE_SMALL_BLOCK)]
    *rows, small = _rows(
        cases, device, repeats, nixl_threads or min(8, len(os.sched_getaffinity(0)))
    )
    if plot:
        from kvrelay.bench.transfer.plot import draw

        draw(rows, plot)
    Console().print(_table(rows, small))
    if as_json:
        print(json.dumps({"rows": rows, "small_block_ms": small["kvrelay_ms"]}))


def _cases(totals: list[int], pieces: list[int], transfers: list[int]) -> list[Case]:
    if any(piece % SMALLEST_PIECE_KIB for piece in pieces):
        raise ConfigError(f"--piece-kib must be a multiple of {SMALLEST_PIECE_KIB}")
    grid = itertools.product([1024 * mib for mib in totals], pieces, get_args(Placement), transfers)
    cases = [case for case in itertools.starmap(Case, grid) if case.pieces >= case.transfers]
    if not cases:
        raise ConfigError("--total-mib is too small to give each transfer a piece")
    return cases


def _rows(cases: list[Case], device: str, repeats: int, nixl_threads: int) -> list[Row]:
    import torch

    from kvrelay.bench.transfer.workload import copy_seconds
    from kvrelay.transfer import ucx  # noqa: F401  its settings pass to both contestants

    def run(contestant: str, threads: int = 0) -> list[Timing]:
        settled = [case._replace(nixl_threads=threads) for case in cases]
        timings = measure(contestant, settled, device, repeats)
        return list(track(timings, contestant, len(cases), console=console, transient=True))

    os.environ["UCX_NET_DEVICES"] = "lo"
    torch.set_num_threads(1)
    console = Console(stderr=True)
    ours = run("ours")
    theirs, pooled = (
        run("nixl", threads) if importlib.util.find_spec("nixl_cu13") else [None] * len(cases)
        for threads in (0, nixl_threads)
    )
    copies = {size: copy_seconds(size, device, repeats) for size in {c.nbytes for c in cases}}
    return [
        {
            "piece_kib": case.piece_kib,
            "placement": case.placement,
            "total_mib": case.total_kib // 1024,
            "transfers": case.transfers,
            "kvrelay_gbps": case.nbytes / our.seconds / 1e9,
            "nixl_gbps": their and case.nbytes / their.seconds / 1e9,
            "nixl_pool_gbps": pool and case.nbytes / pool.seconds / 1e9,
            "copy_gbps": case.nbytes / copies[case.nbytes] / 1e9,
            "kvrelay_ms": 1000 * our.seconds,
            "transport": our.how,
            "nixl_operation": their and their.how,
            "nixl_threads": nixl_threads,
        }
        for case, our, their, pool in zip(cases, ours, theirs, pooled, strict=True)
    ]


def _table(rows: list[Row], small: Row) -> Table:
    table = Table(
        *("MiB", "piece\nKiB", "placement", "at\nonce", "kvrelay"),
        *("NIXL", "ratio", f"NIXL, {small['nixl_threads']}\nthreads", "ratio", "copy"),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        title=f"GB/s over {rows[0]['transport']}, bytes checked",
        caption=f"One block of {small['piece_kib']} KiB: {small['kvrelay_ms']:.2f} ms",
    )
    for row in rows:
        ours = row["kvrelay_gbps"]
        table.add_row(
            *(str(row[key]) for key in ("total_mib", "piece_kib", "placement", "transfers")),
            f"{ours:.1f}",
            *_beside(ours, row["nixl_gbps"]),
            *_beside(ours, row["nixl_pool_gbps"]),
            f"{row['copy_gbps']:.1f}",
        )
    return table


def _beside(ours: float, theirs: float | None) -> tuple[str, str]:
    return (f"{theirs:.1f}", f"{ours / theirs:.2f}") if theirs else ("not installed", "")
