"""The registry of engines: what it takes to run a worker of each, and to try it out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, get_args

from kvrelay.core.config import ClusterConfig, LegOrder, Role, ScheduleStyle


class EngineTraits(NamedTuple):
    title: str  # as its makers spell it
    serve: Callable[[ClusterConfig, Role, int], None]  # runs one worker on that port
    usual_styles: tuple[ScheduleStyle, ...]
    is_supervised: bool = False  # it is another project's server, which supervisor.py stands beside
    serves_alone: bool = True  # a worker can answer a whole request
    cache_size_flag: str | None = None  # without which it profiles its GPU to size its cache
    queue_metric: str | None = None  # its own histogram of how long requests wait for their KV
    cache_reset_path: str = "/reset_prefix_cache"  # for a POST, which succeeds only if it empties
    tiny_model: Mapping[str, int] = {}  # what its kernels ask of the tests' model


def _serve_builtin(config: ClusterConfig, role: Role, port: int) -> None:
    from kvrelay.builtin.worker.process import serve

    serve(config, role, port)


def _serve_vllm(config: ClusterConfig, role: Role, port: int) -> None:
    from kvrelay.integrations.vllm.launch import serve

    serve(config.section(role), role, port, config.pulls_prefixes, config.roles == "flexible")


def _serve_sglang(config: ClusterConfig, role: Role, port: int) -> None:
    from kvrelay.integrations.sglang.launch import serve

    serve(config.section(role), role, port)


ENGINES = {
    "kvrelay": EngineTraits("kvrelay", _serve_builtin, usual_styles=get_args(LegOrder)),
    "vllm": EngineTraits(
        "vLLM",
        _serve_vllm,
        usual_styles=("context_first", "auto"),
        is_supervised=True,
        cache_size_flag="--kv-cache-memory-bytes",
        queue_metric="vllm:request_queue_time_seconds",
        cache_reset_path="/v1/reset_prefix_cache",
        tiny_model={"head_dim": 64},
    ),
    "sglang": EngineTraits(
        "SGLang",
        _serve_sglang,
        usual_styles=("generation_first",),
        is_supervised=True,
        serves_alone=False,
        cache_size_flag="--max-total-tokens",
        cache_reset_path="/flush_cache",
        tiny_model={"head_dim": 64},
    ),
}


def engine_of(config: ClusterConfig) -> EngineTraits:
    return ENGINES[config.context_servers.engine]
