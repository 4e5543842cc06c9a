"""What chaos checks of the cluster itself, before the traffic and in each pause of it."""

from collections.abc import Iterable

from kvrelay.core.errors import KVRelayError
from kvrelay.testing.chaos.report import Report
from kvrelay.testing.chaos.schedule import Fault
from kvrelay.testing.client import UNREACHABLE
from kvrelay.testing.cluster import Cluster


def check_injection(cluster: Cluster, faults: Iterable[Fault]) -> None:
    """Only the servers that will get a rule need to have fault injection on."""
    needed = {
        server
        for fault in faults
        if fault.point
        for server in (cluster.gen if fault.place == "lender" else cluster.servers_at(fault.point))
    }
    for server in filter(needed.__contains__, cluster.servers):
        try:
            server.faults()
        except (*UNREACHABLE, AssertionError) as error:
            raise KVRelayError(f"cannot use {server.admin_url}/faults: {error}") from None


def audit(cluster: Cluster, report: Report, patience: float) -> None:
    """Add each crash and each leak to the report's findings."""
    for server in cluster.servers:
        try:
            server.check_running()
        except KVRelayError as crash:
            report.findings.append(str(crash))
        if "Traceback (most recent call last)" in server.log():  # a retry may have hidden it
            report.findings.append(f"{server.name} logged an unexpected exception")
    report.audits += 1
    try:
        _audit_pools(cluster, report, patience)
    except UNREACHABLE as error:
        report.findings.append(f"a worker does not answer /stats: {error}")


def _audit_pools(cluster: Cluster, report: Report, patience: float) -> None:
    try:
        cluster.wait_clean(patience)
    except AssertionError as leak:
        report.findings.append(f"leaked: {leak}")
    for worker in (worker for worker in cluster.workers if worker.running):
        stats = worker.stats()
        blocks, links = stats["blocks"], stats["links"]
        report.transports.update(str(link["transport"]) for link in links if link["bytes"])
        if missing := abs(blocks["total"] - blocks["free"] - blocks["cached"]):
            report.leaked_blocks += missing
            report.findings.append(f"{worker.name} leaked {missing} blocks: {blocks}")
