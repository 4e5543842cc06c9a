"""Swaps transformers' RMS norms, eight GPU kernels each, for torch's single one."""

import functools
import inspect

import torch
from torch import nn
from torch.nn.functional import rms_norm


@torch.inference_mode()
def fuse_norms(model: nn.Module) -> None:
    """Models name their variants alike, so a norm is swapped only if it gives the same values."""
    for norm in model.modules():
        weight, eps = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", None)
        if weight is None or eps is None or weight.ndim != 1:
            continue
        if len(inspect.signature(norm.forward).parameters) != 1:
            continue
        ramp = torch.linspace(-1, 3, len(weight), device=weight.device)
        trial = torch.stack([ramp, ramp * eps**0.5])
        expected = rms_norm(trial, weight.shape, weight.float(), eps)
        if torch.allclose(norm(trial).float(), expected, rtol=1e-4, atol=1e-6):
            norm.forward = functools.partial(
                rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps
            )
