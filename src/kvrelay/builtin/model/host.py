"""How the workers on one host share its cores."""

import os
from collections import Counter

from kvrelay.core.config import ClusterConfig, Role

_ANY_ADDRESS = ("0.0.0.0", "::")


def ranks_on_host(cluster: ClusterConfig, role: Role) -> int:
    """How many model processes the cluster's `urls` put on the host of a worker of `role`."""
    ranks: Counter[str] = Counter()
    for section in (cluster.context_servers, cluster.generation_servers):
        for url in section.urls:
            ranks[_machine(url.rpartition(":")[0])] += section.tensor_parallel_size
    own = cluster.section(role)
    host = own.advertised_hostname or own.hostname
    # A worker that listens everywhere cannot tell which entry is its own: assume the fullest host.
    found = max(ranks.values(), default=0) if host in _ANY_ADDRESS else ranks[_machine(host)]
    return max(found, own.tensor_parallel_size)


def thread_share(host_ranks: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // host_ranks)


def _machine(host: str) -> str:
    host = host.strip("[]")
    return "localhost" if host.startswith("127.") or host == "::1" else host
