"""Divides a model over ranks, following transformers' tensor-parallel plan where it serves.

Each rank always holds only its own heads' KV. Where the plan does not divide an attention's
projections, every rank computes them whole, attends for its heads, and gathers the others'.
"""

import re
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import heads_of
from kvrelay.kernels.attention import Operands

_OUTPUTS, _INPUTS = 0, 1  # the dimensions of a Linear's weight
_PROJECTIONS = {"q_proj", "k_proj", "v_proj"}


class Shard:
    """One rank's share of a model."""

    def __init__(self, model: Any, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.kv_heads: dict[nn.Module, int] = {}  # in the whole model, of each divided attention
        self._cuts: dict[str, tuple[int, range]] = {}
        if ranks > 1:
            for name, styles in _planned_blocks(model).items():
                self._divide(name, model.get_submodule(name), styles)

    def share(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of the named parameter."""
        if name not in self._cuts:
            return whole
        dimension, part = self._cuts[name]
        if dimension == _INPUTS and whole.ndim == 1:  # a bias must enter the sum only once
            return whole if self.rank == 0 else torch.zeros_like(whole)
        return whole.narrow(dimension, part.start, len(part)).clone()

    def own_heads(self, attention: nn.Module, operands: Operands) -> Operands:
        query, key, value = operands[:3]
        if attention not in self.kv_heads:
            query = query[:, _span(self._query_heads(query.shape[1]))]
            heads = _span(heads_of(self.rank, self.ranks, key.shape[1]))
            key, value = key[:, heads], value[:, heads]
        sinks = operands.sinks
        if sinks is not None:
            sinks = sinks[_span(self._query_heads(len(sinks)))]
        return operands._replace(query=query, key=key, value=value, sinks=sinks)

    def expected_heads(self, attention: nn.Module, output: Tensor) -> Tensor:
        """The output with the heads that the attention's output projection takes."""
        if attention in self.kv_heads:
            return output
        parts = [output.new_empty(output.shape) for _ in range(self.ranks)]
        dist.all_gather(parts, output.contiguous())
        return torch.cat(parts, dim=1)

    def _divide(self, name: str, block: Any, styles: dict[str, str]) -> None:
        linears = {
            child: style
            for child, style in styles.items()
            if not style.startswith("replicated") and isinstance(getattr(block, child), nn.Linear)
        }
        widening = {child for child, style in linears.items() if style == "colwise"}
        narrowing = [child for child, style in linears.items() if style == "rowwise"]
        if not widening or len(narrowing) != 1 or len(linears) != len(widening) + 1:
            return
        last = getattr(block, narrowing[0])
        if widening == _PROJECTIONS and _has_plain_heads(block, last):
            size = block.head_dim
            self.kv_heads[block] = block.k_proj.out_features // size
            inner = _scaled(self._query_heads(last.in_features // size), size)
            kv = _scaled(heads_of(self.rank, self.ranks, self.kv_heads[block]), size)
            parts = {"q_proj": inner, "k_proj": kv, "v_proj": kv}
        elif _is_plain_mlp(block, widening, last):
            ends = [last.in_features * rank // self.ranks for rank in (self.rank, self.rank + 1)]
            inner = range(*ends)
            parts = dict.fromkeys(widening, inner)
        else:
            return
        cuts = {child: (_OUTPUTS, part) for child, part in parts.items()}
        for child, cut in (cuts | {narrowing[0]: (_INPUTS, inner)}).items():
            self._cuts |= {f"{name}.{child}.weight": cut, f"{name}.{child}.bias": cut}
        last.register_forward_hook(_sum_over_ranks)

    def _query_heads(self, heads: int) -> range:
        if heads % self.ranks:
            raise ConfigError(f"{heads} attention heads cannot be divided over {self.ranks} ranks")
        return heads_of(self.rank, self.ranks, heads)


def _planned_blocks(model: Any) -> dict[str, dict[str, str]]:
    """For each module with children in the plan, those children's styles."""
    blocks: defaultdict[str, dict[str, str]] = defaultdict(dict)
    plan = model.tp_plan or {}
    for name, _ in model.named_modules():
        if style := plan.get(re.sub(r"\.\d+\.", ".*.", name)):
            parent, _, child = name.rpartition(".")
            blocks[parent][child] = style
    return blocks


def _has_plain_heads(block: Any, last: nn.Linear) -> bool:
    """Whether heads meet nothing but the projections, sinks, and norms that all of them share."""
    if not hasattr(block, "head_dim") or block.q_proj.out_features != last.in_features:
        return False
    divided = (block.q_proj, block.k_proj, block.v_proj, last)
    rest = [p for c in block.children() if c not in divided for p in c.parameters()]
    return block.k_proj.out_features == block.v_proj.out_features and all(
        p.shape == (block.head_dim,) for p in rest
    )


def _is_plain_mlp(block: nn.Module, widening: set[str], last: nn.Linear) -> bool:
    weighted = [child for child in block.children() if list(child.parameters())]
    return (
        not hasattr(block, "head_dim")
        and len(weighted) == len(widening) + 1
        and all(getattr(block, child).out_features == last.in_features for child in widening)
    )


def _sum_over_ranks(module: nn.Module, inputs: object, output: Tensor) -> None:
    dist.all_reduce(output)


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _span(heads: range) -> slice:
    return slice(heads.start, heads.stop)
