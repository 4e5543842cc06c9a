"""The benchmark's picture: rate against piece size, with a panel for each total."""

from itertools import product
from pathlib import Path
from typing import Any

from kvrelay.console.plots import drawing

CONTESTANTS = {
    "kvrelay_gbps": ("kvrelay", "#0b6bcb"),
    "nixl_gbps": ("NIXL", "#d9730d"),
    "nixl_pool_gbps": ("NIXL with threads", "#8a3ffc"),
}
LINES = {"scattered": "o-", "contiguous": "s--"}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    totals, crowds = (sorted({row[key] for row in rows}) for key in ("total_mib", "transfers"))
    pieces = sorted({row["piece_kib"] for row in rows})
    with drawing(path, max(3.2 * len(totals), 9.6), 3 * len(crowds) + 0.6) as figure:
        panels = figure.subplots(len(crowds), len(totals), sharex=True, sharey=True, squeeze=False)
        for axes, (transfers, total) in zip(panels.flat, product(crowds, totals), strict=True):
            own = [r for r in rows if (r["total_mib"], r["transfers"]) == (total, transfers)]
            _panel(axes, own)
            axes.set(title=f"{total} MiB, {transfers} at once", xlabel="piece, KiB", ylabel="GB/s")
            axes.set_xticks(pieces, map(str, pieces))
            axes.label_outer()
        legend = panels[0][-1].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)


def _panel(axes: Any, rows: list[dict[str, Any]]) -> None:
    from matplotlib.ticker import LogFormatter

    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3)
    for (key, (name, colour)), (placement, style) in product(CONTESTANTS.items(), LINES.items()):
        if points := [row for row in rows if row["placement"] == placement and row[key]]:
            pieces, rates = [row["piece_kib"] for row in points], [row[key] for row in points]
            axes.plot(pieces, rates, style, color=colour, label=f"{name}, {placement}")
    if rows:
        axes.axhline(rows[0]["copy_gbps"], color="grey", label="one contiguous copy")
