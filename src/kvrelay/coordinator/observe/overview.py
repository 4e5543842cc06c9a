"""What an operator should see first: who hands off to whom, and what is wrong.

It is drawn from the last minute's outcomes, and from the workers' own `/stats`.
"""

from collections.abc import Iterator

from kvrelay.coordinator.observe.cluster_info import (
    ClusterDetails,
    ClusterState,
    LinkInfo,
    WorkerDetails,
)
from kvrelay.coordinator.observe.outcomes import WINDOW_SECONDS, Outcomes, kind_of


def links(workers: list[WorkerDetails]) -> list[LinkInfo]:
    """As each gen sees them. It knows its ctx by epoch, as the control port is not the HTTP one."""
    urls = {w.stats.epoch if w.stats else w.epoch: w.url for w in workers if w.epoch}
    return [
        LinkInfo(
            ctx=urls.get(link["epoch"] or "", link["peer"]),
            gen=worker.url,
            transport=link["transport"],
            bytes=link["bytes"],
            gbps=link["gbps"],
            slow="tcp" in (link["transport"] or ""),
        )
        for worker in workers
        if "gen" in worker.roles and worker.stats
        for link in worker.stats.links
        if not link.get("sends")  # to a ctx that pulls prefixes from it
    ]


def state(info: ClusterDetails) -> ClusterState:
    if info.problem:
        return "not serving"
    return "failing" if info.last_minute and info.last_minute.are_failing else "serving"


def warnings(info: ClusterDetails) -> Iterator[str]:
    if info.last_minute is None:
        yield "one of the coordinator's processes does not answer"
    else:
        yield from _about_requests(info.last_minute)
    if info.why_whole:
        yield f"requests are served whole: {info.why_whole}"
    yield from _about_lost_transfers(info.workers)
    for problem in info.discovery_problems:
        yield f"{problem}. Known workers go on serving, and new ones are not seen"
    for problem in {routing.problem for routing in info.routing.values() if routing.problem}:
        yield f"routing is degraded: {problem}"
    for worker in info.workers:
        yield from _about_worker(worker, info.routing[worker.role].degraded)
    if slow := [link for link in info.links if link.slow]:
        others = f" (and on {len(slow) - 1} more)" if slow[1:] else ""
        yield (
            f"KV moves over TCP on the link from {slow[0].ctx} to {slow[0].gen}{others}, "
            "which is slow: run `kvrelay doctor` on their hosts"
        )


def _about_requests(outcomes: Outcomes) -> Iterator[str]:
    def sentence(count: int, what: str, causes: dict[str, int] | None = None) -> str:
        listed = ", ".join(f"{cause}: {n:,}" for cause, n in (causes or {}).items())
        why = f" ({listed})" if listed else ""
        return f"{count:,} of {outcomes.total:,} requests in the last minute {what}{why}"

    if outcomes.failed:
        yield sentence(outcomes.failed, "failed", outcomes.causes)
    if outcomes.refused:
        yield sentence(outcomes.refused, "got 429, because a queue or the coordinator was full")
    # A few of these are usual. When they are the rule, clients are not getting their answers.
    if 2 * outcomes.invalid > outcomes.total:
        codes = {code: n for code, n in outcomes.errors.items() if kind_of(code) == "invalid"}
        yield sentence(outcomes.invalid, "could not be accepted as sent", codes)
    if 2 * outcomes.cancelled > outcomes.total:
        yield sentence(outcomes.cancelled, "ended because the client left")


def _about_lost_transfers(workers: list[WorkerDetails]) -> Iterator[str]:
    """A retry can hide these from the client, and a client that leaves hides them from us."""
    lost = [
        (failure["age_ms"], worker.name, failure["message"])
        for worker in workers
        if worker.stats
        for failure in worker.stats.failed_transfers
        if failure["age_ms"] < 1000 * WINDOW_SECONDS
    ]
    if lost:
        _, name, message = min(lost)
        others = len({name for _, name, _ in lost}) - 1
        also = f" (other workers that lost one: {others})" if others else ""
        yield f"{name} lost a transfer in the last minute: {message}{also}"


def _about_worker(worker: WorkerDetails, routing_degraded: bool) -> Iterator[str]:
    name = worker.name
    if worker.state == "down":
        yield f"{name} is down: {worker.problem}"
        return
    if worker.problem:
        yield worker.problem
    if worker.state == "unhealthy":
        yield f"{name} is unhealthy: its /health says why"
    if worker.stats is None and worker.admin_url:
        yield f"{name} does not answer GET /stats"
    if stuck := worker.stats and worker.stats.stuck_blocks:
        yield f"{name} has {stuck} blocks stuck under transfers that will not end"
    stats = worker.stats.links if worker.stats else []
    if idle := next(filter(None, (link.get("idle_adapters") for link in stats)), None):
        yield f"{name} moves KV over TCP, though its host has RDMA ({', '.join(idle)})"
    if routing_degraded and worker.degraded:
        yield f"routing is degraded: {name} is picked by load, not by cache ({worker.degraded})"
