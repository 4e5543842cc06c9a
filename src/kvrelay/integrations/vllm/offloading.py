"""Keeps the hand-off under `--kv-offloading-size`.

That flag puts an offloading connector's name in place of ours, and leaves our module's path. So
vLLM looks the name up here, and gets a MultiConnector of both.
"""

from copy import copy
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvrelay.integrations.vllm.settings import CONNECTOR, EXTRA_KEYS


class WithOffloading(MultiConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(_with_both(vllm_config), role, kv_cache_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> Any:
        return super().get_required_kvcache_layout(_with_both(vllm_config))

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        return super().build_prom_metrics(_with_both(vllm_config), *args, **kwargs)


OffloadingConnector = SimpleCPUOffloadConnector = LMCacheMPConnector = WithOffloading


def _with_both(vllm_config: Any) -> Any:
    given = vllm_config.kv_transfer_config
    extra = given.kv_connector_extra_config
    ours = CONNECTOR | {
        "kv_role": given.kv_role,
        "kv_port": given.kv_port,
        "kv_connector_extra_config": {key: extra[key] for key in extra if key in EXTRA_KEYS},
    }
    theirs = {
        "kv_connector": given.kv_connector,
        "kv_role": given.kv_role,
        "kv_connector_extra_config": {key: extra[key] for key in extra if key not in EXTRA_KEYS},
    }
    both = copy(vllm_config)
    both.kv_transfer_config = replace(
        given,
        kv_connector="MultiConnector",
        kv_connector_module_path=None,
        kv_connector_extra_config={"connectors": [ours, theirs]},
    )
    return both
