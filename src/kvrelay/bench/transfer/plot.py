"""The benchmark's picture: rate against piece size, with a panel for each total."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

CONTESTANTS = {
    "kvrelay_gbps": ("kvrelay", "#0b6bcb"),
    "nixl_gbps": ("NIXL", "#d9730d"),
    "nixl_pool_gbps": ("NIXL with threads", "#8a3ffc"),
}
LINES = {"scattered": "o-", "contiguous": "s--"}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    totals, crowds = (sorted({row[key] for row in rows}) for key in ("total_mib", "transfers"))
    size = max(3.2 * len(totals), 9.6), 3 * len(crowds) + 0.6
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(len(crowds), len(totals), sharex=True, sharey=True, squeeze=False)
    for line, transfers in zip(panels, crowds, strict=True):
        line[0].set_ylabel("GB/s")
        for axes, total in zip(line, totals, strict=True):
            axes.set_title(f"{total} MiB, {transfers} at once")
            _panel(
                axes, [r for r in rows if (r["total_mib"], r["transfers"]) == (total, transfers)]
            )
    pieces = sorted({row["piece_kib"] for row in rows})
    for axes in panels[-1]:
        axes.set_xticks(pieces, map(str, pieces))
        axes.set_xlabel("piece, KiB")
    legend = panels[0][-1].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _panel(axes: Any, rows: list[dict[str, Any]]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3)
    for key, (name, colour) in CONTESTANTS.items():
        for placement, style in LINES.items():
            points = [
                (r["piece_kib"], r[key]) for r in rows if r["placement"] == placement and r[key]
            ]
            if points:
                axes.plot(
                    *zip(*points, strict=True), style, color=colour, label=f"{name}, {placement}"
                )
    if rows:
        axes.axhline(rows[0]["copy_gbps"], color="grey", label="one contiguous copy")
