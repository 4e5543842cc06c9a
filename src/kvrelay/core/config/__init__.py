"""The cluster's configuration."""

from kvrelay.core.config.load import load_config
from kvrelay.core.config.schema import (
    ROLES,
    ClusterConfig,
    KVCacheConfig,
    KVEventsConfig,
    LegOrder,
    MembershipConfig,
    ProcessConfig,
    Role,
    ScheduleStyle,
    TlsConfig,
    TransceiverConfig,
    WorkerConfig,
    api_key,
    cluster_secret,
)

__all__ = [
    "ROLES",
    "ClusterConfig",
    "KVCacheConfig",
    "KVEventsConfig",
    "LegOrder",
    "MembershipConfig",
    "ProcessConfig",
    "Role",
    "ScheduleStyle",
    "TlsConfig",
    "TransceiverConfig",
    "WorkerConfig",
    "api_key",
    "cluster_secret",
    "load_config",
]
