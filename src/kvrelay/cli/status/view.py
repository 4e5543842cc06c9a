"""Draws `/cluster_info?details=1` on a terminal. It reads without colour too."""

import itertools
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from kvrelay.coordinator.observe.cluster_info import ClusterDetails, LinkInfo, WorkerDetails
from kvrelay.core.errors import KVRelayError

_BAR_CELLS = 16
_MOST_LEASES = 10
_OUTCOMES = "ok", "failed", "refused", "invalid", "cancelled"
_BLOCKS = {
    "held": ("█", "yellow"),
    "active": ("▓", "blue"),
    "cached": ("░", "cyan"),
    "free": ("·", "dim"),
}
_STATES = {"serving": "green", **dict.fromkeys(["paused", "draining", "unpaired"], "yellow")}


def view(url: str, info: ClusterDetails | KVRelayError) -> RenderableType:
    if isinstance(info, KVRelayError):
        return Text.assemble(_text(url, "bold"), "  ", _text(f"no answer: {info}", "bold red"))
    parts: list[RenderableType] = [*_summary(url, info)]
    if workers := info.workers:
        versions = [_versions(workers)] if any(worker.weights for worker in workers) else []
        shares = [_shares(workers)] if info.roles == "flexible" else []
        links, leases = _links(info.links), _leases(workers)
        for part in _pools(workers), *shares, *versions, _transfers(workers), links, leases:
            parts += "", part
    return Group(*parts)


def _summary(url: str, info: ClusterDetails) -> Iterator[Text]:
    yield Text.assemble(_text(url, "bold"), "  ", _state(info))
    routing = (f"{role} by {each.policy}" for role, each in info.routing.items())
    how = ["flexible roles"] if info.roles == "flexible" else routing
    yield _text(", ".join([info.model, info.schedule_style, *how]), "dim")
    usable = sum(_worker_state(worker) == "serving" for worker in info.workers)
    figures = f"{usable} of {len(info.workers)} workers serving"
    if counts := info.last_minute:
        figures += "; last minute: " + ", ".join(f"{getattr(counts, k):,} {k}" for k in _OUTCOMES)
    yield _text(figures)
    for warning in info.warnings:
        yield _text(f"! {warning}", "yellow")


def _state(info: ClusterDetails) -> Text:
    if info.state != "serving":
        reason = info.problem if info.state != "stopping" else "new requests get 503"
        return _text(": ".join(filter(None, [info.state, reason])), "bold red")
    return _text("serving, with warnings", "yellow") if info.warnings else _text("serving", "green")


def _worker_state(worker: WorkerDetails) -> str:
    return "unpaired" if worker.state == "serving" and worker.problem else worker.state


def _pools(workers: list[WorkerDetails]) -> Group:
    table = _table("worker", "state", "pool", numbers=tuple(_BLOCKS))
    for worker in workers:
        blocks = worker.stats.blocks if worker.stats else {}
        state = _worker_state(worker)
        table.add_row(
            _text(worker.name),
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


def _shares(workers: list[WorkerDetails]) -> Table:
    table = _table("time spent", numbers=("prefill", "decode"))
    for worker in workers:
        if worker.state != "down":
            work = worker.work
            table.add_row(
                _text(worker.name), f"{work.prefill_share:.0%}", f"{work.decode_share:.0%}"
            )
    return table


def _versions(workers: list[WorkerDetails]) -> Table:
    table = _table("versions", "weights", "adapters", numbers=())
    for worker in workers:
        loaded = (f"{name} {of}" for name, of in worker.adapters.items() if name in worker.models)
        table.add_row(_text(worker.name), _text(worker.weights or "-"), _text(", ".join(loaded)))
    return table


def _transfers(workers: list[WorkerDetails]) -> Table:
    outcomes = "in_flight", "completed", "timed_out", "cancelled", "failed"
    table = _table("transfers", numbers=tuple(name.replace("_", " ") for name in outcomes))
    for worker in workers:
        if worker.stats:
            counts = worker.stats.transfers
            table.add_row(_text(worker.name), *(_number(counts.get(name)) for name in outcomes))
    return table


def _links(links: list[LinkInfo]) -> RenderableType:
    table = _table("link (ctx → gen)", "transport", numbers=("GB/s", "moved"))
    for link in links:
        table.add_row(
            _text(f"{link.ctx} → {link.gen}"),
            _text(f"{link.transport or '-'}{' (slow)' * link.slow}"),
            f"{link.gbps:.3g}" if link.gbps else "-",
            decimal(link.bytes),
            style="yellow" if link.slow else None,
        )
    return table if links else Text("no links yet: the first hand-off makes one", "dim")


def _leases(workers: list[WorkerDetails]) -> RenderableType:
    leases = [
        (worker, lease)
        for worker in workers
        if "ctx" in worker.roles and worker.transfers
        for lease in worker.transfers.transfers
    ]
    if not leases:
        return Text("no live leases", "dim")
    leases.sort(key=lambda pair: -pair[1]["age_ms"])
    table = _table("lease on", "request", "state", numbers=("blocks", "age"))
    for worker, lease in leases[:_MOST_LEASES]:
        table.add_row(
            _text(worker.name),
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


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _text(text: str, style: str = "") -> Text:
    """Text from outside can neither be markup nor drive the terminal."""
    return Text("".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text), style)
