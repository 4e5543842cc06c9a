"""Every setting, with its default. docs/configuration.md says what each one does."""

import os
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

from kvrelay.core.config.tenants import TenantConfig, check_tenant_names
from kvrelay.core.layout import Count, Positive
from kvrelay.core.urls import port_of

Port = Annotated[int, Meta(ge=0, le=65535)]
Role = Literal["ctx", "gen"]
ROLES: tuple[Role, Role] = ("ctx", "gen")
LegOrder = Literal["context_first", "generation_first"]
ScheduleStyle = Literal["auto", LegOrder]  # `auto` chooses the order for each request
PositiveTime = Annotated[float, Meta(ge=0.001, le=1e9)]
MIB = 1 << 20
DNS = "dns://"  # before a name that stands for all its addresses
# Either role may shape an answer, and the two compare only their weights when they pair.
_SAME_IN_BOTH_ROLES = "chat_template", "use_generation_config", "tokenizer", "tokenizer_revision"
# The flags among `engine_args` that shape only a decoder's answers, or may hold such flags.
_ANSWER_FLAG = re.compile(
    r"parser|tool|chat.template|generation.config|model.name|model.len|logprobs|structured.outputs"
    r"|^--config$"
)


class TransceiverConfig(Struct, kw_only=True):
    kv_transfer_timeout_ms: Positive = 60_000
    max_lease_ms: Positive | None = None
    queue_timeout_ms: Positive = 240_000
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"
    staging_mib: Positive = 256
    control_port: Port = 0
    ucx_port_range: Annotated[str, Meta(pattern=r"^\d+-\d+$")] | None = None
    allow_tcp: bool = True
    allow_mapped_reads: bool = True
    backend: str = "DEFAULT"  # any name loads, since TensorRT-LLM's files have others
    verify_transfers: bool = False

    def __post_init__(self) -> None:
        if self.max_lease < self.timeout:
            raise ValueError("max_lease_ms is shorter than kv_transfer_timeout_ms")

    @property
    def timeout(self) -> float:
        """Seconds of silence that end a hand-off."""
        return self.kv_transfer_timeout_ms / 1000

    @property
    def max_lease(self) -> float:
        """Seconds after which a lease ends, renewed or not."""
        if self.max_lease_ms:
            return self.max_lease_ms / 1000
        return max(5 * self.timeout, self.longest_wait)

    @property
    def longest_wait(self) -> float:
        """Seconds that a gen may need a lease for: all of its queue, and then a silent transfer."""
        return (self.queue_timeout_ms + self.kv_transfer_timeout_ms) / 1000


class KVEventsConfig(Struct, kw_only=True):
    """vLLM's ZMQ publisher, under vLLM's keys."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    replay_endpoint: str | None = None
    buffer_steps: Positive = 10_000
    hwm: Positive = 100_000
    topic: str = ""


class KVCacheConfig(Struct, kw_only=True):
    max_tokens: Positive | None = None
    free_gpu_memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.9
    dtype: str = "auto"  # any other is for vLLM to judge
    tokens_per_block: Positive = 32
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = False
    host_cache_size: Count | None = None  # bytes
    max_attention_window: Annotated[list[Positive], Meta(min_length=1)] | None = None
    event_buffer_max_size: Count = 0
    kv_cache_event_hash_algo: Literal["auto", "v1_block_key", "v2_sha256", "v2_sha256_64"] = "auto"
    kv_events_config: KVEventsConfig = field(default_factory=KVEventsConfig)
    poison_freed_blocks: bool = False


class RouterConfig(Struct, kw_only=True):
    type: Literal["round_robin", "load_balancing", "kv_cache_aware"] = "round_robin"
    enable_prefix_pulls: bool | Literal["always"] = True  # of ctx's router, if kv_cache_aware


class ConditionalConfig(Struct, kw_only=True):
    max_local_prefill_length: Count = 0


class MembershipConfig(Struct, kw_only=True):
    cluster_uri: Annotated[str, Meta(pattern=r"^etcds?://.")]
    cluster_name: str = ""
    heartbeat_interval_sec: Annotated[float, Meta(gt=0)] = 5
    inactive_timeout_sec: Positive = 10
    username: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if (self.ca_file or self.cert_file) and not self.uses_tls:
            raise ValueError("ca_file and cert_file are for TLS: start cluster_uri with etcds://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs its cert_file")

    @property
    def uses_tls(self) -> bool:
        return self.cluster_uri.startswith("etcds:")


class AutoscalingConfig(Struct, kw_only=True):
    target_utilization: Annotated[float, Meta(gt=0, lt=1)] = 0.7
    requests_per_gen: Positive | None = None
    window_ms: Positive = 30_000


class OtlpConfig(Struct, kw_only=True):
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        self.otlp_traces_endpoint = (self.otlp_traces_endpoint or "").strip() or None
        try:
            _ = urlsplit(self.otlp_traces_endpoint or "").port
        except ValueError as error:
            raise ValueError(f"otlp_traces_endpoint is not an address: {error}") from None


class TlsConfig(Struct, kw_only=True, frozen=True):
    """PEM files: this process's certificate, its key, and who signs the cluster's certificates."""

    cert_file: Annotated[str, Meta(min_length=1)]
    key_file: Annotated[str, Meta(min_length=1)]
    ca_file: Annotated[str, Meta(min_length=1)]
    trusted_fabric: bool = False  # KV may cross hosts by RDMA, which nothing here encrypts


class ProcessConfig(Struct, kw_only=True):
    """What workers and coordinators both have."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    served_model_name: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    hostname: str = "127.0.0.1"
    allow_insecure_bind: bool = False
    internal_request_auth_key: str | None = None  # TensorRT-LLM's name for the cluster secret
    tls: TlsConfig | None = None
    enable_fault_injection: bool = False
    max_body_bytes: Positive = 8 * MIB
    drain_timeout_ms: Positive = 120_000
    perf_metrics_max_requests: Count = 256
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"


class WorkerConfig(ProcessConfig, kw_only=True):
    """One role's section, with all that it inherits filled in."""

    urls: list[str] = []  # normalised to host:port or dns://name:port
    num_instances: Count | None = None  # how many `kvrelay up` starts, if there are no urls
    router: RouterConfig = field(default_factory=RouterConfig)
    engine: Literal["kvrelay", "vllm", "sglang"] = "kvrelay"
    admin_urls: list[str] = []  # for each of another engine's urls, its side port
    engine_args: list[str] = []  # for that engine's server
    advertised_hostname: str | None = None
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_num_tokens: Count = 0  # 0 leaves this, or the batch size, to the engine
    max_seq_len: Positive | None = None
    max_batch_size: Count = 0
    max_queue_size: Positive = 1024
    tensor_parallel_size: Positive = 1
    pipeline_parallel_size: Positive = 1  # these two are vLLM's
    data_parallel_size: Positive = 1
    num_threads: Positive | None = None
    enable_cuda_graphs: bool = True
    use_generation_config: bool = True
    stall_timeout_ms: Positive = 60_000
    kv_cache_config: KVCacheConfig = field(default_factory=KVCacheConfig)
    cache_transceiver_config: TransceiverConfig = field(default_factory=TransceiverConfig)

    def __post_init__(self) -> None:
        if self.is_builtin:
            self.max_num_tokens = self.max_num_tokens or 2048
            self.max_batch_size = self.max_batch_size or 64
        self.urls = [_host_and_port(url, self.tls) for url in self.urls]
        if repeated := [url for url in self.urls if self.urls.count(url) > 1]:
            raise ValueError(f"urls lists {repeated[0]} twice")
        self.admin_urls = [_host_and_port(url, self.tls) for url in self.admin_urls]
        if (self.admin_urls or self.engine_args) and self.is_builtin:
            raise ValueError("admin_urls and engine_args are for `engine: vllm` or `sglang`")
        if self.data_parallel_size > 1 and self.engine != "vllm":
            raise ValueError("data_parallel_size is for `engine: vllm`: list more urls instead")
        cache = self.kv_cache_config
        if self.is_builtin and cache.dtype not in ("auto", self.dtype):
            raise ValueError(
                f"kv_cache_config.dtype is {cache.dtype}, but the built-in engine keeps KV in the "
                "model's dtype: remove it, or use `engine: vllm`"
            )
        if not self.is_builtin and cache.max_attention_window:
            raise ValueError(
                "kv_cache_config.max_attention_window is for the built-in engine: remove it, "
                "and override the model's sliding_window in engine_args, as by --hf-overrides"
            )
        if self.admin_urls and len(self.admin_urls) != len(self.urls):
            raise ValueError("admin_urls needs one side port for each of urls")
        for url, admin_url in zip(self.urls, self.admin_urls, strict=False):
            is_name = url.startswith(DNS) or admin_url.startswith(DNS)
            if is_name and url.rpartition(":")[0] != admin_url.rpartition(":")[0]:
                raise ValueError(f"{url} and its side port {admin_url} must have one dns:// name")

    @property
    def num_to_start(self) -> int:
        """How many of these workers a cluster on one host has."""
        return sum(not url.startswith(DNS) for url in self.urls) or self.num_instances or 1

    def side_port_of(self, port: int) -> int | None:
        """That of the server on `port`, unless `admin_urls` lists none, or several."""
        pairs = zip(self.urls, self.admin_urls, strict=False)
        found = {port_of(admin_url) for url, admin_url in pairs if port_of(url) == port}
        return found.pop() if len(found) == 1 else None

    @property
    def num_ranks(self) -> int:
        """Those of one server, each of which takes a GPU."""
        stages = self.pipeline_parallel_size if self.engine == "vllm" else 1
        return self.tensor_parallel_size * stages * self.data_parallel_size

    @property
    def is_builtin(self) -> bool:
        """Then a worker's node answers on its own port, and it has no side port."""
        return self.engine == "kvrelay"

    @property
    def loads_connector(self) -> bool:
        """Whether starting this worker means starting another engine with kvrelay inside it."""
        if self.engine == "sglang":
            return True
        given = " ".join(self.engine_args)
        names_others = re.search("--kv[-_]transfer[-_]config", given)
        return self.engine == "vllm" and (not names_others or "KVRelayConnector" in given)


class ClusterConfig(ProcessConfig, kw_only=True):
    port: Port = 8000
    num_workers: Positive = 1
    max_retries: Count = 1
    max_concurrent_requests: Positive = 8192
    tenants: dict[str, TenantConfig] = {}
    worker_timeout_ms: Positive = 3000
    schedule_style: ScheduleStyle = "auto"
    roles: Literal["fixed", "flexible"] = "fixed"
    # What flexible roles aim for.
    ttft_ms: PositiveTime | None = None
    tpot_ms: PositiveTime | None = None
    gap_ms: PositiveTime | None = None
    conditional_disagg_config: ConditionalConfig | None = None
    disagg_cluster: MembershipConfig | None = None
    dns_refresh_ms: Positive = 2000
    autoscaling: AutoscalingConfig = field(default_factory=AutoscalingConfig)
    otlp_config: OtlpConfig = field(default_factory=OtlpConfig)
    context_servers: WorkerConfig = field(default_factory=WorkerConfig)
    generation_servers: WorkerConfig = field(default_factory=WorkerConfig)

    def __post_init__(self) -> None:
        check_tenant_names(self.tenants)
        if (engine := self.context_servers.engine) != self.generation_servers.engine:
            raise ValueError("context_servers and generation_servers must have the same engine")
        for key in _SAME_IN_BOTH_ROLES:
            if getattr(self.context_servers, key) != getattr(self.generation_servers, key):
                raise ValueError(f"context_servers and generation_servers must have the same {key}")
        if engine != "kvrelay" and self.context_servers.chat_template:
            raise ValueError(f"with `engine: {engine}`, give --chat-template in engine_args")
        if engine == "sglang" and self.context_servers.tokenizer_revision:
            raise ValueError("SGLang has no tokenizer_revision: name a folder in `tokenizer`")
        if engine == "sglang" and (self.roles == "flexible" or self.conditional_disagg_config):
            raise ValueError(
                "an SGLang server cannot both prefill and decode: remove `roles: flexible` and "
                "conditional_disagg_config"
            )
        if self.roles == "flexible":
            self._check_flexible()
        if len(self._secrets) > 1:
            raise ValueError("internal_request_auth_key must be the same wherever it is set")
        if any(bool(self.section(role).tls) != bool(self.tls) for role in ROLES):
            raise ValueError("tls is for every process or for none: set it at the top of the file")
        ctx, gen = (self.section(role).cache_transceiver_config for role in ("ctx", "gen"))
        if not ctx.max_lease_ms and ctx.max_lease < gen.longest_wait:  # the queue is gen's
            ctx.max_lease_ms = round(1000 * gen.longest_wait)

    def _check_flexible(self) -> None:
        """Any worker may then answer, so none may answer otherwise than a gen."""
        if self.conditional_disagg_config:
            raise ValueError("`roles: flexible` replaces conditional_disagg_config: remove that")
        ctx, gen = (
            {f"max_seq_len: {section.max_seq_len}", *_answer_flags(section.engine_args)}
            for section in map(self.section, ROLES)
        )
        if own := sorted(ctx ^ gen):
            raise ValueError(
                f"with `roles: flexible` any worker may answer, but only one section has {own[0]}"
            )

    def roles_of(self, role: Role) -> tuple[Role, ...]:
        """Those that the workers of a section take, its own first."""
        return (role, "gen" if role == "ctx" else "ctx") if self.roles == "flexible" else (role,)

    @property
    def transfer_timeout(self) -> float:
        """T in seconds, of the role that has the longer one."""
        roles = self.context_servers, self.generation_servers
        return max(role.cache_transceiver_config.timeout for role in roles)

    @property
    def queue_timeout(self) -> float:
        """Likewise for `queue_timeout_ms`."""
        roles = self.context_servers, self.generation_servers
        return max(role.cache_transceiver_config.queue_timeout_ms for role in roles) / 1000

    @property
    def pulls_prefixes(self) -> bool:
        """Whether a ctx pulls the prefixes that other workers have cached."""
        router = self.context_servers.router
        return router.type == "kv_cache_aware" and bool(router.enable_prefix_pulls)

    @property
    def routed_by_cache(self) -> set[Role]:
        """The roles whose caches decide where a request goes, which takes its tokens."""
        if self.roles == "flexible":
            return set(ROLES)
        roles = {role for role in ROLES if self.section(role).router.type == "kv_cache_aware"}
        return roles | {"gen"} if self.conditional_disagg_config else roles

    @property
    def always_pulls(self) -> bool:
        """Even where computing would be quicker, as tests of pulls need."""
        return self.pulls_prefixes and self.context_servers.router.enable_prefix_pulls == "always"

    def section(self, role: Role) -> WorkerConfig:
        return self.context_servers if role == "ctx" else self.generation_servers

    def secret_variables(self) -> dict[str, str]:
        """What a server's environment lacks to have this file's secret. One of its own stays."""
        if cluster_secret() or not self._secrets:
            return {}
        return {"KVRELAY_CLUSTER_SECRET": next(iter(self._secrets))}

    @property
    def _secrets(self) -> set[str]:
        processes = self, self.context_servers, self.generation_servers
        return {(each.internal_request_auth_key or "").strip() for each in processes} - {""}


def api_key() -> str | None:
    return os.environ.get("KVRELAY_API_KEY", "").strip() or None


def cluster_secret() -> str | None:
    return os.environ.get("KVRELAY_CLUSTER_SECRET", "").strip() or None


def etcd_password() -> str | None:
    return os.environ.get("KVRELAY_ETCD_PASSWORD", "").rstrip("\r\n") or None


def _host_and_port(url: str, tls: TlsConfig | None) -> str:
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    is_whole = parts.hostname and parts.port and not parts.path.strip("/")
    if parts.scheme == "https" and not tls:
        raise ValueError(f"{url!r} needs the section `tls`")
    if parts.scheme not in ("http", "https", "dns") or not is_whole:
        raise ValueError(f"{url!r} is not host:port, http://host:port or dns://name:port")
    return DNS + parts.netloc if parts.scheme == "dns" else parts.netloc


def _answer_flags(engine_args: list[str]) -> list[str]:
    """Each with its values, however they were joined to it."""
    flags: list[list[str]] = [[""]]
    for argument in engine_args:
        if argument.startswith("-"):
            flags.append(argument.split("=", 1))
        else:
            flags[-1].append(argument)
    return [" ".join(flag) for flag in flags if _ANSWER_FLAG.search(flag[0])]
