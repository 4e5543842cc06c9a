"""All that reaches past SGLang's interface for back ends, and what is refused at start-up.

SGLang only logs a hook that it cannot apply. These are assignments, so a missing name raises.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_loader import loader

from kvrelay.core.errors import ConfigError
from kvrelay.integrations.sglang.backend import KVManager, KVReceiver, KVSender
from kvrelay.integrations.sglang.rank import SchedulerRank
from kvrelay.node.weights import Weights

_VERSIONS = "0.5.17.", "1.0."
_SPLIT = "has one node for one scheduler, whose ranks may divide only the heads"
_MOVES = "needs the KV to stay in the device's pool"
# Flags, each with the only value that it may have, and why.
_FIXED = {
    **dict.fromkeys(
        ("dp_size", "attn_dp_size", "pp_size", "attn_cp_size", "dcp_size"), (1, _SPLIT)
    ),
    **dict.fromkeys(("enable_dp_attention", "enable_prefill_cp"), (False, _SPLIT)),
    **dict.fromkeys(("enable_hierarchical_cache", "enable_lmcache"), (False, _MOVES)),
    **dict.fromkeys(("enable_unified_memory", "enable_memory_saver"), (False, _MOVES)),
    "disaggregation_decode_host_receive_threshold": (1, _MOVES),
    "disaggregation_decode_allocation_policy": ("early", "decides when a decoder reserves"),
    "disaggregation_enable_kv_checksum": (False, "has verify_transfers for that"),
    "enable_pd_role_switch": (False, "keeps a server's role"),
    "speculative_algorithm": (None, "does not move a drafter's KV"),
}


@contextmanager
def hooked(scheduler: Any, server_args: Any) -> Iterator[None]:
    """Around the scheduler's constructor."""
    _check(server_args)
    KVManager.is_hooked, watched = True, dict[torch.nn.Module, Weights]()
    _wrap(loader, "_initialize_model", partial(_watch_weights, watched))
    yield
    if not (weights := watched.get(scheduler.tp_worker.model_runner.model)):
        raise ConfigError(f"kvrelay cannot follow the weights of a {server_args.load_format} load")
    if is_prefill := server_args.disaggregation_mode == "prefill":
        queue = scheduler.disagg_prefill_bootstrap_queue
    else:
        queue = scheduler.disagg_decode_prealloc_queue
    rank = SchedulerRank(scheduler, queue, weights, "ctx" if is_prefill else "gen")

    def begin_side(original: Callable[..., Any], req: Any, *more: Any, **named: Any) -> Any:
        """SGLang tells a back end nothing of a request but its room."""
        made = original(req, *more, **named)
        side = req.disagg_kv_sender if is_prefill else made.kv_receiver
        if isinstance(side, KVSender | KVReceiver):  # and not SGLang's own, for a warm-up
            side.begin(rank, req)
        return made

    _wrap(queue, "create_sender" if is_prefill else "_create_receiver_and_enqueue", begin_side)
    _wrap(scheduler, "process_input_requests", rank.process_inputs)
    _wrap(ScheduleBatch, "prepare_for_extend", rank.prepare_prefill)
    _wrap(scheduler, "run_batch", rank.run_batch)
    _wrap(scheduler.tree_cache, "take_events", rank.take_events)


def _check(server_args: Any) -> None:
    if not f"{(found := version('sglang'))}.".startswith(_VERSIONS):
        raise ConfigError(f"kvrelay's back end fits SGLang 1.0 and 0.5.17, and this is {found}")
    for name, (only, reason) in _FIXED.items():
        if (value := getattr(server_args, name, None)) not in (only, None):
            raise ConfigError(f"--{name.replace('_', '-')} is {value}, but kvrelay {reason}")


def _watch_weights(
    watched: dict[torch.nn.Module, Weights], build: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """The checkpoint passes through `load_weights`, and so do most updates."""
    model = build(*given, **named)
    weights = watched[model] = Weights((), model.named_parameters)
    if not torch.distributed.get_rank():
        load = model.load_weights
        model.load_weights = lambda tensors, **how: load(weights.loading(tensors), **how)
    return model


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if not callable(original := getattr(owner, name, None)):
        raise ConfigError(f"this SGLang has no `{name}`, which kvrelay's back end hooks")
    setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))
