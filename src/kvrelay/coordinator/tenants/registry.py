"""The tenants that the cluster's file lists, and whose key is whose."""

from kvrelay.coordinator.tenants.counts import MAX_TENANTS, OpenCounts
from kvrelay.coordinator.tenants.keys import key_digest, read_keys
from kvrelay.coordinator.tenants.tenant import Tenant
from kvrelay.core.config import ClusterConfig
from kvrelay.core.config.tenants import OPERATOR
from kvrelay.core.errors import ConfigError


class Tenants:
    """Make it before the coordinator's processes are forked."""

    def __init__(self, config: ClusterConfig) -> None:
        self.by_name: dict[str, Tenant] = {}  # empty without the section
        self.open = OpenCounts(config.num_workers)
        self._owners: dict[bytes, str] = {}
        if config.tenants:
            self.load(config)

    def load(self, config: ClusterConfig) -> None:
        """It changes nothing if it raises. A tenant that was removed loses only its keys."""
        if len({*self.by_name, *config.tenants} - {OPERATOR}) > MAX_TENANTS:
            raise ConfigError(f"a coordinator knows {MAX_TENANTS} tenants at most, since its start")
        self._owners = read_keys(config)
        self.by_name.setdefault(OPERATOR, Tenant(OPERATOR))
        for name, settings in config.tenants.items():
            tenant = self.by_name.setdefault(name, Tenant(name))
            tenant.weight, tenant.priority = settings.weight, settings.priority
            tenant.max_concurrent_requests = settings.max_concurrent_requests

    def owner_of(self, key: bytes) -> str | None:
        return self._owners.get(key_digest(key))

    def is_over_limit(self, tenant: Tenant) -> bool:
        most = tenant.max_concurrent_requests
        return most is not None and self.open.total(tenant.name) > most
