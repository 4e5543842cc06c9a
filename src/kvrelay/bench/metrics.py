"""What a server says of itself on its `/metrics`."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvrelay.launch.server import ServerProcess, get


def read_metrics(server: ServerProcess, *prefixes: str) -> list[Sample]:
    """Only those whose names begin so, since a whole page is slow to parse."""
    page = get(f"{server.url}/metrics", server.secret, timeout=60).data.decode()
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(prefixes))
    return [s for family in text_string_to_metric_families(wanted) for s in family.samples]
