"""Taking a port, with the checks that come before it."""

import errno
import resource
import socket

from kvrelay.core.config import ClusterConfig, ProcessConfig, WorkerConfig, api_key, cluster_secret
from kvrelay.core.errors import ConfigError
from kvrelay.core.network import check_bind
from kvrelay.core.tls import credentials

BACKLOG = 4096
_SPARE_DESCRIPTORS = 512  # for following workers, for releases and for saying no


def listen(config: ProcessConfig, port: int, *, shared: bool = False) -> socket.socket:
    """Call it before any slow start-up work. Processes that all pass `shared` split the port."""
    where = address(config.hostname, port)
    if config.tls:
        credentials(config.tls)
    try:
        found = socket.getaddrinfo(config.hostname, port, type=socket.SOCK_STREAM)
        family, *_, bound = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both
        _require_credential(config, str(bound[0]))
        listener = socket.create_server(bound, family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"cannot listen on {where}: port {port} is already in use") from None
        raise ConfigError(f"cannot listen on {where}: {error.strerror}") from None
    raise_file_limit()
    return listener


def _require_credential(config: ProcessConfig, host: str) -> None:
    """The cluster secret guards a worker, but not the routes that a coordinator has for clients."""
    if isinstance(config, ClusterConfig):
        if config.tenants:  # all those routes then need a key
            return
        credential, kind, variable = api_key(), "an API key", "KVRELAY_API_KEY"
    else:
        credential, kind, variable = cluster_secret(), "a secret", "KVRELAY_CLUSTER_SECRET"
    is_allowed = bool(credential or config.allow_insecure_bind)
    check_bind(host, is_allowed=is_allowed, credential=variable, kind=kind)


def raise_file_limit() -> None:
    """Each open stream takes a descriptor or two, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def max_connections() -> int:
    """Those that a server accepts. The other descriptors are for files, peers and transfers."""
    return _max_files() * 3 // 4


def max_open_requests(config: ClusterConfig) -> tuple[int, str]:
    """A coordinator's limit, and what sets it. A request takes a descriptor at each end."""
    affordable = max(_max_files() // 4, (_max_files() - _SPARE_DESCRIPTORS) // 2)
    return _lower(affordable, config.max_concurrent_requests, "max_concurrent_requests")


def max_open_legs(config: WorkerConfig) -> tuple[int, str]:
    """A worker's limit, and what sets it."""
    wanted = config.max_batch_size + config.max_queue_size
    return _lower(affordable_legs(), wanted, "max_queue_size + max_batch_size")


def affordable_legs() -> int:
    """It leaves descriptors for events, releases and 429s."""
    return _max_files() // 2


def _lower(affordable: int, wanted: int, setting: str) -> tuple[int, str]:
    if affordable < wanted:
        return affordable, f"the process may open only {_max_files()} files: raise `ulimit -n`"
    return wanted, setting


def _max_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def advertised_host(config: WorkerConfig) -> str:
    """The name by which peers dial a worker, which cannot be a wildcard."""
    wildcard = config.hostname in ("0.0.0.0", "::")
    return config.advertised_hostname or (socket.gethostname() if wildcard else config.hostname)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
