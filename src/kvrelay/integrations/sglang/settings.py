"""What an SGLang server can do, and all that decides its KV."""

import os
from array import array
from functools import lru_cache
from hashlib import sha256
from typing import Any

from sglang.srt.utils.network import get_local_ip_auto

from kvrelay.core.config import Role
from kvrelay.http.sockets import affordable_legs
from kvrelay.integrations.sglang.cache import PagedCache
from kvrelay.node.engine import Abilities, Identity
from kvrelay.node.environment import config_from_environment
from kvrelay.node.kv_settings import named_settings
from kvrelay.node.weights import Weights, digest, digest_tensors

_OF_SERVER = "quantization", "quantization_param_path", "mm_process_config"


def read_abilities(scheduler: Any, role: Role) -> Abilities:
    config = config_from_environment(role, hostname=scheduler.server_args.host)
    if config.hostname in ("0.0.0.0", "::"):
        config.advertised_hostname = config.advertised_hostname or get_local_ip_auto()
    return Abilities(
        config=config,
        roles=(role,),
        max_seq_len=scheduler.model_config.context_len,
        max_batch_size=scheduler.max_running_requests,
        max_num_tokens=scheduler.chunked_prefill_size or scheduler.max_prefill_tokens,
        max_legs=affordable_legs(),
        bounds_queue=False,
    )


def side_port(server_args: Any, role: Role) -> int:
    """A decoder ignores the bootstrap port, which a prefill server on its host may have."""
    if role == "ctx":
        return int(server_args.disaggregation_bootstrap_port)
    return int(os.environ.get("KVRELAY_SIDE_PORT", 0))


def read_identity(scheduler: Any, cache: PagedCache, weights: Weights) -> Identity:
    config = scheduler.model_config
    own = {name: getattr(scheduler.server_args, name) or None for name in _OF_SERVER}
    own |= {
        "dtype": str(config.dtype),
        "the first token's fields": {name: table.shape[1] for name, table in cache.rows.items()},
        "page_size": cache.page_size if cache.window else None,  # a window begins with a page
    }
    weights.end_first_load()
    settings = named_settings(config.hf_config.to_dict(), own)
    return Identity(f"{config.hf_config.architectures[0]} in SGLang", settings, weights)


def request_digest(req: Any, runner: Any) -> bytes:
    """An image's tokens are its hash. An adapter counts by its content, as its id is local."""
    adapter = req.lora_id and _adapter_digest(runner.lora_manager.loras.get(req.lora_id))
    salts = (req.extra_key or "").replace(req.lora_id or "", ""), getattr(req, "cache_salt", None)
    others = digest(salts, adapter, req.input_embeds).encode()
    return sha256(array("q", req.origin_input_ids).tobytes() + others).digest()


@lru_cache(8)  # it keeps them alive, too
def _adapter_digest(adapter: Any) -> str:
    layers = [adapter.embedding_layers, *(layer.weights for layer in adapter.layers)]
    return digest(adapter.scaling, [digest_tensors(layer.items()) for layer in layers])
