"""Draws `/cluster_info?details=1` on a terminal. It reads without colour too."""

import itertools
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

Json = dict[str, Any]

_BAR_CELLS = 16
_MOST_LEASES = 10
_OUTCOMES = "ok", "failed", "refused", "invalid", "cancelled"
_BLOCKS = {
    "held": ("█", "yellow"),
    "active": ("▓", "blue"),
    "cached": ("░", "cyan"),
    "free": ("·", "dim"),
}
_STATES = {"serving": "green", "draining": "yellow", "unpaired": "yellow"}


def view(url: str, info: Json) -> RenderableType:
    parts: list[RenderableType] = [*_summary(url, info)]
    if workers := info.get("workers"):
        for part in _pools(workers), _transfers(workers), _links(info["links"]), _leases(workers):
            parts += "", part
    return Group(*parts)


def _summary(url: str, info: Json) -> Iterator[Text]:
    yield Text.assemble(_text(url, "bold"), "  ", _state(info))
    if "model" in info:
        routing = (f"{role} by {how['policy']}" for role, how in info["routing"].items())
        yield _text(", ".join([info["model"], info["schedule_style"], *routing]), "dim")
        usable = sum(_worker_state(worker) == "serving" for worker in info["workers"])
        figures = f"{usable} of {len(info['workers'])} workers serving"
        if counts := info.get("last_minute"):
            figures += "; last minute: " + ", ".join(f"{counts[k]:,} {k}" for k in _OUTCOMES)
        yield _text(figures)
        for warning in info["warnings"]:
            yield _text(f"! {warning}", "yellow")


def _state(info: Json) -> Text:
    if info["state"] != "serving":
        reason = info["problem"] if info["state"] != "stopping" else "new requests get 503"
        return _text(": ".join(filter(None, [info["state"], reason])), "bold red")
    return (
        _text("serving, with warnings", "yellow") if info["warnings"] else _text("serving", "green")
    )


def _worker_state(worker: Json) -> str:
    state: str = worker["state"]
    return "unpaired" if state == "serving" and worker["problem"] else state


def _pools(workers: list[Json]) -> Group:
    table = _table("worker", "state", "pool", numbers=tuple(_BLOCKS))
    for worker in workers:
        blocks = (worker["stats"] or {}).get("blocks") or {}
        state = _worker_state(worker)
        table.add_row(
            _name(worker),
            _text(state, _STATES.get(state, "bold red")),
            bar(blocks),
            *(_number(blocks.get(state)) for state in _BLOCKS),
        )
    legend = (Text(f"{cell} {state}", style) for state, (cell, style) in _BLOCKS.items())
    return Group(table, Text("  ").join(legend))


def bar(blocks: dict[str, int]) -> Text:
    """A state with any block at all gets a cell, since one leaked block is worth seeing."""
    present = {state: blocks[state] for state in _BLOCKS if blocks.get(state)}
    spare, total = _BAR_CELLS - len(present), sum(present.values())
    edges = (round(spare * upto / total) for upto in itertools.accumulate(present.values()))
    text = Text()
    for state, (start, end) in zip(present, itertools.pairwise([0, *edges]), strict=True):
        cell, style = _BLOCKS[state]
        text.append(cell * (1 + end - start), style)
    return text


def _transfers(workers: list[Json]) -> Table:
    outcomes = "in_flight", "completed", "timed_out", "cancelled", "failed"
    table = _table("transfers", numbers=tuple(name.replace("_", " ") for name in outcomes))
    for worker in workers:
        if counts := (worker["stats"] or {}).get("transfers"):
            table.add_row(_name(worker), *(_number(counts.get(name)) for name in outcomes))
    return table


def _links(links: list[Json]) -> RenderableType:
    table = _table("link (ctx → gen)", "transport", numbers=("GB/s", "moved"))
    for link in links:
        table.add_row(
            _text(f"{link['ctx']} → {link['gen']}"),
            _text(f"{link['transport'] or '-'}{' (slow)' * link['slow']}"),
            f"{link['gbps']:.3g}" if link["gbps"] else "-",
            decimal(link["bytes"]),
            style="yellow" if link["slow"] else None,
        )
    return table if links else Text("no links yet: the first hand-off makes one", "dim")


def _leases(workers: list[Json]) -> RenderableType:
    leases = [
        (worker, lease)
        for worker in workers
        if worker["role"] == "ctx"
        for lease in (worker["transfers"] or {}).get("transfers", ())
    ]
    if not leases:
        return Text("no live leases", "dim")
    leases.sort(key=lambda pair: -pair[1]["age_ms"])
    table = _table("lease on", "request", "state", numbers=("blocks", "age"))
    for worker, lease in leases[:_MOST_LEASES]:
        table.add_row(
            _name(worker),
            _text(lease["request_id"] or "-"),
            _text(lease["state"] if lease["peer"] else "unclaimed"),
            _number(lease["blocks"]),
            f"{lease['age_ms'] / 1000:.1f} s",
        )
    younger = len(leases) - _MOST_LEASES
    return Group(table, Text(f"and {younger} younger", "dim")) if younger > 0 else table


def _table(*words: str, numbers: tuple[str, ...]) -> Table:
    return Table(
        *(Column(word, overflow="fold") for word in words),
        *(Column(number, justify="right", no_wrap=True) for number in numbers),
        box=None,
        pad_edge=False,
    )


def _name(worker: Json) -> Text:
    return _text(f"{worker['role']} {worker['url']}")


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _text(text: str, style: str = "") -> Text:
    """Text from outside can neither be markup nor drive the terminal."""
    return Text("".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text), style)
