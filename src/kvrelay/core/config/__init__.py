"""The cluster's configuration."""

from kvrelay.core.config.load import load_config
from kvrelay.core.config.schema import (
    ClusterConfig,
    KVCacheConfig,
    KVEventsConfig,
    MembershipConfig,
    ProcessConfig,
    Role,
    ScheduleStyle,
    TransceiverConfig,
    WorkerConfig,
    api_key,
    cluster_secret,
)

__all__ = [
    "ClusterConfig",
    "KVCacheConfig",
    "KVEventsConfig",
    "MembershipConfig",
    "ProcessConfig",
    "Role",
    "ScheduleStyle",
    "TransceiverConfig",
    "WorkerConfig",
    "api_key",
    "cluster_secret",
    "load_config",
]
