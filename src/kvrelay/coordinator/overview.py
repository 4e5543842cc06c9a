"""What an operator should see first: who hands off to whom, and what is wrong.

Both are drawn from the workers' own `/stats`, any part of which another engine may leave out.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Link(Struct):
    ctx: str
    gen: str
    transport: str | None  # known after the first transfer
    bytes: int
    gbps: float | None
    slow: bool


def links(workers: list[Json]) -> list[Link]:
    """As each gen sees them. It knows its ctx by epoch, as the control port is not the HTTP one."""
    urls = {_stats(w).get("epoch") or w["epoch"]: w["url"] for w in workers if w["epoch"]}
    return [
        Link(
            ctx=urls.get(link.get("epoch"), link["peer"]),
            gen=worker["url"],
            transport=link.get("transport"),
            bytes=link.get("bytes", 0),
            gbps=link.get("gbps"),
            slow="tcp" in (link.get("transport") or ""),
        )
        for worker in workers
        if worker["role"] == "gen"
        for link in _stats(worker).get("links", ())
    ]


def warnings(info: Json) -> Iterator[str]:
    """`info` is the rest of the answer to `/cluster_info?details=1`."""
    for problem in info["discovery_problems"]:
        yield f"{problem}. Known workers go on serving, and new ones are not seen"
    for problem in {routing.get("problem") for routing in info["routing"].values()} - {None}:
        yield f"routing is degraded: {problem}"
    for worker in info["workers"]:
        yield from _about_worker(worker, info["routing"][worker["role"]]["degraded"])
    if slow := [link for link in info["links"] if link.slow]:
        others = f" (and on {len(slow) - 1} more)" if slow[1:] else ""
        yield (
            f"KV moves over TCP on the link from {slow[0].ctx} to {slow[0].gen}{others}, "
            "which is slow: run `kvrelay doctor` on their hosts"
        )


def _about_worker(worker: Json, routing_degraded: bool) -> Iterator[str]:
    name = f"{worker['role']} {worker['url']}"
    if worker["state"] == "down":
        yield f"{name} is down: {worker['problem']}"
        return
    if worker["problem"]:
        yield worker["problem"]
    if worker["state"] == "unhealthy":
        yield f"{name} is unhealthy: its /health says why"
    if worker["stats"] is None and worker["admin_url"]:
        yield f"{name} does not answer GET /stats"
    if stuck := _stats(worker).get("stuck_blocks"):
        yield f"{name} has {stuck} blocks stuck under transfers that will not end"
    if routing_degraded and worker["degraded"]:
        yield f"routing is degraded: {name} is picked by load, not by cache ({worker['degraded']})"


def _stats(worker: Json) -> Json:
    return worker["stats"] or {}
