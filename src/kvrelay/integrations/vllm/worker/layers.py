"""Describes the layers of one rank, in terms that the other ranks and other servers can compare."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kvrelay.integrations.vllm.groups import CacheGroup, Kind

# These keep a token's K and V, or its latent, in the token's own row. So they pair with each other,
# across block sizes and stride orders. Other back ends arrange a block's bytes as they please.
_ROW_BACKENDS = frozenset(
    [
        "FLASH_ATTN",
        "FLASHINFER",
        "TRITON_ATTN",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "TRITON_MLA",
    ]
)
# The values of --kv-cache-dtype under which they still do, each with what it makes of a byte.
_ROW_DTYPES = {
    **dict.fromkeys(["auto", "float16", "bfloat16"], ""),
    **dict.fromkeys(["fp8", "fp8_e4m3"], "fp8_e4m3"),
    "fp8_e5m2": "fp8_e5m2",
}
_SCALES = "_k_scale", "_v_scale"
_NUMBERED = re.compile(r"(.*?)(\d+)")


class Form(NamedTuple):
    """Layers of one form move together, as one group of a `Pool`."""

    is_draft: bool
    group: int  # vLLM's
    kind: Kind
    block_size: int  # the scheduler's, of which a kernel may see several smaller blocks
    window: int | None
    heads: int  # of all ranks together
    shape: tuple[int, ...]  # a rank's: blocks, heads, tokens and content
    dtype: torch.dtype
    encoding: str  # all else that decides what the bytes mean


class Layer(NamedTuple):
    name: str
    form: Form
    scales: tuple[tuple[str, float], ...] = ()  # by which its quantized K and V were divided


def describe_layers(
    vllm_config: Any, groups: Sequence[CacheGroup], tensors: Mapping[str, torch.Tensor]
) -> Iterator[Layer]:
    modules = vllm_config.compilation_config.static_forward_context
    for index, group in enumerate(groups):
        owners: dict[int, str] = {}  # a layer may use the KV of an earlier one
        for name in group.specs:
            owners.setdefault(tensors[name].data_ptr(), name)
        for name in owners.values():
            spec, tensor, module = group.specs[name], tensors[name], modules[name]
            form = Form(
                is_draft=_is_draft(vllm_config, name),
                group=index,
                kind=group.kind,
                block_size=group.block_size,
                window=group.window,
                heads=_all_heads(vllm_config, group, spec),
                shape=tuple(tensor.shape),
                dtype=tensor.dtype,
                encoding=_encoding(group, spec, module, tensor),
            )
            yield Layer(name, form, _scales(module) if tensor.itemsize == 1 else ())


def _is_draft(vllm_config: Any, name: str) -> bool:
    """A drafter's layers are numbered after the model's, or have a prefix of their own."""
    if vllm_config.speculative_config is None:
        return False
    numbered = _NUMBERED.match(name)
    layers = vllm_config.model_config.get_total_num_hidden_layers()
    return name.startswith(("draft", "mtp")) or bool(numbered and int(numbered[2]) >= layers)


def _all_heads(vllm_config: Any, group: CacheGroup, spec: Any) -> int:
    ranks: int = vllm_config.parallel_config.tensor_parallel_size
    if group.kind is Kind.STATE:  # each rank's share of it counts as a head
        return 1 if spec.tp_replicated else ranks
    if spec.num_kv_heads > 1:
        return int(spec.num_kv_heads * ranks)
    model = vllm_config.model_config
    distinct = spec.max_tp_shards or (1 if model.use_mla else model.get_total_num_kv_heads())
    return int(min(ranks, distinct))


def _encoding(group: CacheGroup, spec: Any, module: Any, tensor: torch.Tensor) -> str:
    if group.kind is Kind.STATE:
        states = zip(spec.shapes, spec.dtypes, strict=True)
        return "states " + " ".join(f"{dtype}{list(shape)}" for shape, dtype in states)
    backend, dtype = module.get_attn_backend().get_name(), getattr(module, "kv_cache_dtype", "auto")
    if backend in _ROW_BACKENDS and dtype in _ROW_DTYPES:
        parts = [_ROW_DTYPES[dtype], "rows"]
    else:
        order = "NHC" if tensor.stride(1) < tensor.stride(2) else "HNC"
        packing = getattr(module, "isa", "")  # on a CPU, the instruction set decides
        parts = [backend, packing, _ROW_DTYPES.get(dtype, dtype), order]
        parts.append(f"blocks of {tensor.shape[2]}")
    if group.kind is Kind.WINDOW:  # vLLM caches a window's first block whole, so it must move whole
        parts.append(f"kept by {group.block_size} tokens")
    return " ".join(filter(None, parts))


def _scales(module: torch.nn.Module) -> tuple[tuple[str, float], ...]:
    buffers = module.named_buffers(recurse=False)
    scales = ((name, scale.flatten().tolist()) for name, scale in buffers if name in _SCALES)
    return tuple((name, value) for name, values in scales for value in values)
