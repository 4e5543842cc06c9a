"""What vLLM tells no connector: that it is paused, what it caches, and what weights it loads.

This reaches past the connector interface. It runs at start-up, so a version of vLLM that lacks
one of these names fails there.
"""

import functools
import inspect
from collections.abc import Callable
from copy import copy
from hashlib import file_digest
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.model_loader import get_model_loader

from kvrelay.core.errors import ConfigError
from kvrelay.node.weights import NamedTensors, Weights, digest, digest_tensors

# The load formats that read a whole checkpoint, each with one in which a single rank can read it.
_READ_ALONE_AS = {
    **{name: name for name in ("auto", "hf", "mistral", "pt", "runai_streamer", "safetensors")},
    "fastsafetensors": "safetensors",
    "instanttensor": "safetensors",
}
_CHECKPOINT_SUFFIXES = ".safetensors", ".bin", ".pt"


def caller(kind: type) -> Any:
    """The object of this class, such as vLLM's scheduler, one of whose methods is running."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(found := frame.f_locals.get("self"), kind):
            return found
    raise ConfigError(f"kvrelay's connector must be built by vLLM's {kind.__name__}")


def watch_cache(manager: Any, note: Callable[[list[Any]], None]) -> None:
    """`note` gets the pool's KV events, whether or not vLLM is to publish them itself."""
    manager.block_pool.enable_kv_cache_events = True
    take_events = manager.take_events

    def take_and_note() -> Any:
        note(events := take_events())
        return events

    manager.take_events = take_and_note


def skip_naps(core: Any, is_in_a_hurry: Callable[[], bool]) -> None:
    """vLLM sleeps for a millisecond after a step without tokens, which a hand-off waits out twice.

    It goes by whether the step says that the model has run. Where nothing else does, it may say so.
    """

    def hurried(step: Callable[[], tuple[Any, bool]]) -> tuple[Any, bool]:
        outputs, has_run = step()
        takes_drafts = core.check_for_draft_tokens and not core.async_scheduling
        return outputs, has_run or (is_in_a_hurry() and not takes_drafts)

    core.step = functools.partial(hurried, core.step)
    core.step_with_batch_queue = functools.partial(hurried, core.step_with_batch_queue)


def watch_weights(worker: Any) -> Weights:
    """Follows every update that passes through the model's `load_weights`, and every adapter."""
    config, model = worker.vllm_config, worker.get_model()
    adapters: Any = config.lora_config and worker.model_runner.lora_manager
    watched = Weights(
        _read_checkpoint(config, model),
        model.named_parameters,
        functools.partial(_digest_adapter, config.lora_config),
        lambda adapter: not adapter.load_inplace and adapter.adapter_id in adapters.list_adapters(),
    )
    _check_unreplaced(Path(config.model_config.model))
    load_weights = model.load_weights
    model.load_weights = lambda weights, **how: load_weights(watched.loading(weights), **how)
    _watch_load_plans(watched)
    if adapters:
        load = adapters._load_adapter

        def load_adapter(adapter: Any) -> Any:
            loaded = load(adapter)
            watched.note_adapter(adapter)
            return loaded

        adapters._load_adapter = load_adapter
    return watched


def _watch_load_plans(watched: Weights) -> None:
    """From vLLM 0.36, one update may copy some tensors itself and pass on only the others."""
    if plan := find_spec("vllm.model_executor.model_loader.reload.plan"):
        module: Any = import_module(plan.name)
        copy_all = module._copy_all

        def note_and_copy(*batch: Any) -> None:
            watched.note_direct_write()
            copy_all(*batch)

        module._copy_all = note_and_copy


def _read_checkpoint(vllm_config: Any, model: Any) -> NamedTensors | None:
    """vLLM has loaded the model before it builds a connector, so this reads the files again."""
    alone = copy(vllm_config.load_config)
    if alone.load_format not in _READ_ALONE_AS:
        return None
    alone.load_format, alone.model_loader_extra_config = _READ_ALONE_AS[alone.load_format], {}
    tensors: NamedTensors = get_model_loader(alone).get_all_weights(vllm_config.model_config, model)
    return tensors


def _check_unreplaced(folder: Path) -> None:
    """Or the files that were read again might not be those that vLLM has loaded."""
    files = [file for file in folder.glob("*") if file.suffix in _CHECKPOINT_SUFFIXES]
    links = [path for path in (folder, *folder.parents, *files) if path.is_symlink()]
    changes = [file.stat().st_ctime for file in files] + [link.lstat().st_ctime for link in links]
    if max(changes, default=0) > psutil.Process().create_time():
        raise ConfigError(f"the weights in {folder} changed while vLLM loaded them: start it again")


def _digest_adapter(lora_config: Any, adapter: Any) -> str:
    files = sorted(Path(get_adapter_absolute_path(adapter.lora_path)).glob("adapter_*"))
    content = [_digest_file(file, file.stat().st_ctime_ns) for file in files if file.is_file()]
    settings = (
        lora_config.lora_dtype,
        sorted(lora_config.target_modules or ()),
        lora_config.enable_tower_connector_lora,
        getattr(lora_config, "enable_embedding_modules", True),  # from vLLM 0.36
    )
    if tensors := getattr(adapter, "_lora_tensors", None):  # likewise, in place of files
        content = [digest(digest_tensors(tensors.items()), adapter._peft_config)]
    return digest(content or adapter.lora_path, adapter.is_3d_lora_weight, settings)


@functools.lru_cache(1024)  # vLLM reads an adapter at every step once it was replaced in place
def _digest_file(path: Path, changed_ns: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
