"""SGLang's `--disaggregation-transfer-backend kvrelay`.

Every SGLang process of the environment calls `register`, which therefore imports nothing of ours.
"""

import enum
import sys
from collections.abc import Callable
from typing import Any

BACKEND = "kvrelay"
_UTILS, _SCHEDULER = "sglang.srt.disaggregation.utils", "sglang.srt.managers.scheduler"


def register() -> None:
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    names = {member.name: member.value for member in TransferBackend} | {"KVRELAY": BACKEND}
    wider = enum.Enum("TransferBackend", names, module=_UTILS)  # type: ignore[misc]
    HookRegistry.register(f"{_UTILS}.TransferBackend", wider, HookType.REPLACE)
    HookRegistry.register(f"{_UTILS}.get_kv_class", _get_kv_class, HookType.AROUND)
    if _SCHEDULER in sys.modules:  # else this process runs none
        HookRegistry.register(f"{_SCHEDULER}.Scheduler.__init__", _init_scheduler, HookType.AROUND)
    add_disagg_transfer_backend_choices([BACKEND])


def _get_kv_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != BACKEND:
        return original(transfer_backend, class_type)
    from kvrelay.integrations.sglang.backend import CLASSES

    return CLASSES[class_type.value]


def _init_scheduler(
    original: Callable[..., None], scheduler: Any, server_args: Any, *more: Any, **named: Any
) -> None:
    is_split = server_args.disaggregation_mode != "null"
    if not (is_split and server_args.disaggregation_transfer_backend == BACKEND):
        original(scheduler, server_args, *more, **named)
        return
    from kvrelay.integrations.sglang.hooks import hooked

    with hooked(scheduler, server_args):
        original(scheduler, server_args, *more, **named)
