"""Loads a model's weights, or makes them up, and takes their fingerprint."""

import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError

__all__ = ["open_model", "place_weights"]

# These say where and by what a config was saved, not what the model computes.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")


def open_model(config: WorkerConfig, device: torch.device, attention: str) -> Any:
    """The model on the CPU. A checkpoint is only mapped, and dummy weights are still empty."""
    try:
        return _open(config, device, attention)
    except Exception as error:  # the hub, JSON, safetensors and each model have their own kinds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(f"cannot load the model {config.model!r}: {reason}") from error


def place_weights(
    model: Any, config: WorkerConfig, device: torch.device, share: Callable[[str, Tensor], Tensor]
) -> str:
    """Put this rank's `share` of each weight on the device, and return the whole's fingerprint."""
    settings, _ = PreTrainedConfig.get_config_dict(config.model)
    settings = {key: value for key, value in settings.items() if key not in _PROVENANCE}
    fingerprint = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    try:
        for name, parameter in sorted(model.named_parameters()):
            if config.load_format == "dummy":
                whole = _dummy(name, parameter, deviation, device)
            else:
                whole = parameter.data.to(device)
            fingerprint.update(_checksums(whole))
            parameter.data = share(name, whole)
        model.to(device)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights of {config.model!r} do not fit on {device}") from error
    return fingerprint.hexdigest()[:32]


def _open(config: WorkerConfig, device: torch.device, attention: str) -> Any:
    if config.model.startswith(("/", ".", "~")) and not Path(config.model).is_dir():
        raise ValueError("there is no such folder")
    settings = AutoConfig.from_pretrained(config.model, trust_remote_code=False)
    if getattr(settings, "quantization_config", None):
        raise ValueError("quantized checkpoints are not supported")
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    else:
        dtype = (device.type == "cuda" and settings.dtype) or torch.float32
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    if config.load_format == "dummy":
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(settings, **options)
        model.tie_weights()
        model.generation_config = GenerationConfig.from_model_config(settings)
    else:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            config.model,
            config=settings,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        model, report = loaded
        # transformers would carry on with random values, and other ones in each process.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        if misshapen := sorted(report["mismatched_keys"]):
            raise ValueError(f"its config and checkpoint differ on the shape of {misshapen[0][0]}")
    return model.eval().requires_grad_(False)


def _dummy(name: str, like: Tensor, deviation: float, device: torch.device) -> Tensor:
    """A weight that depends on its name and shape alone.

    torch's generators differ between devices, and NumPy's needs minutes for billions of values.
    So NumPy draws one short series, and each row is a different stretch of it.
    """
    if like.ndim < 2:
        return torch.full_like(like, 0 if name.endswith("bias") else 1, device=device)
    columns = like.shape[-1]
    rows = like.numel() // columns
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    series = torch.from_numpy(generator.normal(0, deviation, rows + columns)).to(like.dtype)
    starts = torch.from_numpy(generator.permutation(rows)).to(device)
    return series.to(device).unfold(0, columns, 1)[starts].view(like.shape)


def _checksums(weight: Tensor) -> bytes:
    """The sum of the words of each 4 KiB. Every bit counts, at the speed of the device's memory."""
    data = weight.flatten().view(torch.uint8)
    whole = len(data) - len(data) % 4096
    if data.storage_offset() % 8:
        data = data.clone()
    sums = data[:whole].view(torch.int64).view(-1, 512).sum(1)
    return sums.cpu().numpy().tobytes() + data[whole:].cpu().numpy().tobytes()
