"""From the rounds' figures to tables, with the ratio to the peer and the targets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvrelay.bench.latency.servers import FLEXIBLE, NO_PULLS, OURS, PLAIN

Figure = Literal[
    "first_token",
    "second_token",
    "busy_first_token",
    "busy_loaded",
    "later_turn",
    "later_turn_computed",
    "requests_per_s",
    "p99_gap",
]

# Each table's title, and what the sizes of its rows count.
_TABLES: dict[Figure, tuple[str, str]] = {
    "first_token": ("First token: ms, and what each adds to plain's", "prompt"),
    "second_token": ("Second token: ms, and what each adds to plain's", "prompt"),
    "busy_first_token": ("First token beside streams: ms, and what each adds to plain's", "prompt"),
    "busy_loaded": ("Prompt tokens handed off beside those streams", "prompt"),
    "later_turn": ("A later turn's first token: ms, and what each adds to plain's", "history"),
    "later_turn_computed": ("Prompt tokens computed for that turn", "history"),
    "requests_per_s": ("Under load: requests a second", "clients"),
    "p99_gap": ("Under load: p99 gap between tokens, ms", "clients"),
}
_DELAYS = "first_token", "second_token", "busy_first_token", "later_turn"
# By size. They are ratios to the peer, but a later turn's are added milliseconds.
_TARGETS: dict[Figure, dict[int, float]] = {
    "first_token": {256: 0.5, 2048: 0.5, 8192: 0.2},
    "second_token": {256: 0.8, 2048: 0.8, 8192: 0.3},
    "busy_first_token": {256: 0.7, 2048: 0.7, 8192: 0.7},
    "later_turn": {2000: 15, 30_000: 25},
    "requests_per_s": {24: 1},
    "p99_gap": {24: 0.4},
}

Round = Mapping[str, float]  # each set-up's figure


@dataclass
class Measured:
    rounds: dict[tuple[Figure, int], list[Round]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def rows(self) -> list[dict[str, Any]]:
        return [summarize(*row, rounds) for row, rounds in self.rounds.items()]


def summarize(figure: Figure, size: int, rounds: Sequence[Round]) -> dict[str, Any]:
    """A delay is taken from plain's in the same round, since a host's speed drifts."""
    values = defaultdict(list)
    for each in rounds:
        for name, value in each.items():
            is_added = figure in _DELAYS and name != PLAIN
            values[name].append(value - each[PLAIN] if is_added else value)
    medians = {name: median(each) for name, each in values.items()}
    peers = [name for name in medians if name not in (PLAIN, OURS, NO_PULLS, FLEXIBLE)]
    best = max if figure == "requests_per_s" else min
    peer = best(peers, key=medians.__getitem__) if peers else None
    ratio = medians[OURS] / medians[peer] if peer and medians[peer] > 0 else None
    target, met = _judge(figure, size, medians, ratio)
    verdict = {"peer": peer, "ratio": ratio, "target": target, "met": met}
    return {"figure": figure, "size": size, "medians": medians, **verdict, "rounds": rounds}


def _judge(
    figure: Figure, size: int, medians: Round, ratio: float | None
) -> tuple[str | None, bool | None]:
    if (limit := _TARGETS.get(figure, {}).get(size)) is None:
        return None, None
    if figure == "later_turn":
        met = medians[OURS] <= min(limit, medians.get(NO_PULLS, limit))
        return f"<= {limit} ms" + (f", {NO_PULLS}" if NO_PULLS in medians else ""), met
    if figure == "requests_per_s":
        return f">= {limit} x", None if ratio is None else ratio >= limit
    return f"<= {limit} x", None if ratio is None else ratio <= limit


def print_tables(results: Measured) -> None:
    console, all_rows = Console(markup=False, highlight=False, emoji=False), results.rows()
    for figure, (title, sizes) in _TABLES.items():
        if rows := [row for row in all_rows if row["figure"] == figure]:
            names = list(dict.fromkeys(name for row in rows for name in row["medians"]))
            headers = sizes, *(name.replace(", ", "\n") for name in names), "x best\npeer", "target"
            columns = (Column(header, justify="right", overflow="fold") for header in headers)
            table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for row in rows:
                cells = (_cell(figure, name, row["medians"].get(name)) for name in names)
                ratio = "-" if row["ratio"] is None else f"{row['ratio']:.2f}"
                verdict = {True: ": met", False: ": missed", None: ""}[row["met"]]
                table.add_row(f"{row['size']:,}", *cells, ratio, (row["target"] or "-") + verdict)
            console.print(title, table)
    for note in results.notes:
        console.print(note, soft_wrap=True)


def _cell(figure: Figure, name: str, value: float | None) -> str:
    if value is None:
        return "-"
    sign = "+" if figure in _DELAYS and name != PLAIN else ""
    decimals = {"busy_loaded": 0, "later_turn_computed": 0, "requests_per_s": 2}.get(figure, 1)
    return f"{value:{sign},.{decimals}f}"
