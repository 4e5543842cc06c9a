"""The kinds of fault that a cluster cannot be given, each with the reason."""

from collections.abc import Iterator

from kvrelay.launch.engines import engine_of
from kvrelay.testing.chaos.schedule import (
    FEW_DESCRIPTORS,
    LENDER_FAULTS,
    LENDER_OUTAGES,
    MEMBERSHIP,
    MID_STREAM,
    SLOW_LINK,
)
from kvrelay.testing.chaos.throttle import check_throttling
from kvrelay.testing.client import Json
from kvrelay.testing.cluster import Cluster


def find_obstacles(cluster: Cluster, info: Json) -> Iterator[tuple[list[str], str]]:
    """`info` is the coordinator's `/cluster_info`."""
    if not info["routing"]["ctx"].get("always_pulls"):
        yield (
            LENDER_FAULTS + LENDER_OUTAGES,
            "a lender's faults need pulls: route ctx by kv_cache_aware, with "
            "`enable_prefix_pulls: always`",
        )
    if not cluster.coordinator.launch:
        return
    for role, workers in ("ctx", cluster.ctx), ("gen", cluster.gen):
        if len(workers) == 1:
            kinds = [kind for kind in MEMBERSHIP if kind.startswith(role)]
            yield kinds, f"the only {role} cannot be taken off the list"
    if len(cluster.gen) == 1:
        yield MID_STREAM, "a stream needs a second gen to go on with"
    config = cluster.config
    if config.disagg_cluster:
        yield MEMBERSHIP, "the workers are listed in etcd, and not in the coordinator's file"
    if engine_of(config).is_supervised:
        yield FEW_DESCRIPTORS, "only a built-in worker can be started with few descriptors"
    sections = config.context_servers, config.generation_servers
    if not all(section.cache_transceiver_config.allow_tcp for section in sections):
        yield [SLOW_LINK], "only TCP can be slowed, and allow_tcp is false"
    try:
        check_throttling(cluster.coordinator.pid)
    except OSError as error:
        yield [SLOW_LINK], f"slowing a link needs the system call pidfd_getfd: {error.strerror}"
