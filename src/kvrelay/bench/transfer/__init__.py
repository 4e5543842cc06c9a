"""`kvrelay bench transfer`: the hand-off between two processes, beside NIXL and a plain copy."""

import importlib.util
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

from kvrelay.bench.transfer.case import SMALLEST_PIECE_KIB, Case, Placement, Timing
from kvrelay.bench.transfer.processes import measure
from kvrelay.bench.transfer.table import Row, table_of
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
    as_json: Annotated[bool, typer.Option("--json", help="End with one JSON object.")] = False,
) -> None:
    """Time the hand-off from the pull to the receipt, beside NIXL and a plain copy."""
    from kvrelay.console.options import require_device
    from kvrelay.testing.certificates import Authority

    require_device(device)
    if plot and not (importlib.util.find_spec("matplotlib") and plot.parent.is_dir()):
        raise ConfigError("--plot needs kvrelay's `plot` extra, and a folder that exists")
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
        from kvrelay.bench.transfer.plot import draw

        draw(rows[:: len(conditions)], plot)
    Console(width=160).print(table_of(rows, small))  # a narrower one would cut figures short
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

    def run(
        contestant: str, threads: int = 0, wanted: object = True, **changes: Any
    ) -> Sequence[Timing | None]:
        if not wanted:
            return [None] * len(cases)
        # Only kvrelay's clock can start at a claim, so its peers' rows need no second run.
        changes |= {} if contestant == "ours" else {"clock": "pull"}
        settled = [case._replace(threads=threads, **changes) for case in cases]
        if contestant == "nixl" and tcp and device == "cuda":
            settled = [
                case._replace(
                    total_kib=min(
                        case.total_kib, max(NIXL_TCP_KIB, case.piece_kib * case.transfers)
                    )
                )
                for case in settled
            ]
        distinct = list(dict.fromkeys(settled))
        timings = measure(contestant, distinct, device, repeats, settings)
        shown = track(timings, contestant, len(distinct), console=console, transient=True)
        by_case = dict(zip(distinct, shown, strict=True))
        return [
            by_case[timed]._replace(seconds=by_case[timed].seconds * asked.nbytes / timed.nbytes)
            for asked, timed in zip(cases, settled, strict=True)
        ]

    torch.set_num_threads(1)
    console, has_nixl = Console(stderr=True), nixl.package() == "nixl_cu13"
    columns = {
        "kvrelay": run("ours"),
        "tls": run("ours", 0, tls, tls=tls),
        "socket": run("sockets", 1, tcp),
        "sockets": run("sockets", threads, tcp),
        "nixl": run("nixl", 0, has_nixl),
        "nixl_pool": run("nixl", threads, has_nixl),
    }
    copies = {size: copy_seconds(size, device, repeats) for size in {c.nbytes for c in cases}}
    return [
        _row(case, {name: column[index] for name, column in columns.items()})
        | {"copy_gbps": case.nbytes / copies[case.nbytes] / 1e9, "nixl_threads": threads}
        for index, case in enumerate(cases)
    ]


def _row(case: Case, timings: dict[str, Timing | None]) -> Row:
    ours, nixl = timings["kvrelay"], timings["nixl"]
    assert ours
    return {
        **{
            key: getattr(case, key)
            for key in ("piece_kib", "placement", "transfers", "clock", "sender")
        },
        **{f"{name}_gbps": t and case.nbytes / t.seconds / 1e9 for name, t in timings.items()},
        "total_mib": case.total_kib // 1024,
        "kvrelay_ms": 1000 * ours.seconds,
        "transport": ours.how,
        "nixl_operation": nixl and nixl.how,
    }
