"""A cluster as its coordinator describes it, wherever its processes were started."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from kvrelay.core.config import TlsConfig, api_key, cluster_secret
from kvrelay.core.errors import KVRelayError
from kvrelay.core.urls import base_url, server_url
from kvrelay.http.known_servers import call_as_member, tls_for
from kvrelay.launch.server import ServerProcess, get_json

S = TypeVar("S", bound=ServerProcess)


class RunningCluster(Generic[S]):
    def __init__(self, servers: Sequence[S]) -> None:
        """The coordinator comes first."""
        self.servers = list(servers)

    @property
    def coordinator(self) -> S:
        return self.servers[0]

    @property
    def workers(self) -> list[S]:
        return self.servers[1:]

    @property
    def ctx(self) -> list[S]:
        return self._of("ctx")

    @property
    def gen(self) -> list[S]:
        return self._of("gen")

    @property
    def url(self) -> str:
        return self.coordinator.url

    def info(self) -> Any:
        key = self.coordinator.secret or self.coordinator.api_key
        return get_json(f"{self.url}/cluster_info", key)

    def members(self) -> list[dict[str, Any]]:
        """The workers as the coordinator sees them."""
        return list(self.info()["workers"])

    def _of(self, role: str) -> list[S]:
        return [server for server in self.servers if server.role == role]


def find_cluster(
    kind: type[S],
    url: str,
    secret: str | None = None,
    key: str | None = None,
    tls: TlsConfig | None = None,
) -> RunningCluster[S]:
    """The coordinator at `url` and its serving workers. Keys default to the environment's."""
    url, secret = base_url(url), secret or cluster_secret()
    call_as_member([url], tls := tls or tls_for(url))
    coordinator = kind("coordinator", "coordinator", url, url, secret, key or api_key())
    cluster = RunningCluster([coordinator])
    try:
        workers, secure = (info := cluster.info())["workers"], bool(info.get("tls"))
    except (ConnectionError, TypeError, KeyError, ValueError) as error:
        raise KVRelayError(f"cannot read {url}/cluster_info: {error}") from None
    if secure and not tls:
        raise KVRelayError(
            f"the workers of {url} ask for a member's certificate: "
            "set KVRELAY_CLUSTER_FILE to a file that has the section `tls`"
        )
    for worker in (worker for worker in workers if worker["state"] == "serving"):
        role, address = worker["role"], server_url(worker["url"], secure=secure)
        admin_url = server_url(worker["admin_url"] or address, secure=secure)
        call_as_member([address, admin_url], tls)
        name = f"{role}{len(cluster._of(role))}"
        cluster.servers.append(kind(role, name, address, admin_url, secret))
    return cluster
