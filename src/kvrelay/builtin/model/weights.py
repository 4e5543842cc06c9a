"""Loads a model's weights, or makes them up, and takes their fingerprint."""

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.initialization import no_init_weights

from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.sampling import SamplingDefaults
from kvrelay.kernels.checksum import page_sums

# These say where and by what a config was saved, not what the model computes.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")


def open_model(config: WorkerConfig, device: torch.device, attention: str) -> Any:
    """The model on the CPU. A checkpoint is only mapped, and dummy weights are still empty."""
    try:
        return _open(config, device, attention)
    except Exception as error:  # the hub, JSON, safetensors and each model have their own kinds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(f"cannot load the model {config.model!r}: {reason}") from error


def sampling_defaults(model: Any, config: WorkerConfig) -> SamplingDefaults:
    """The keys of `generation_config.json` that vLLM reads too."""
    if not config.use_generation_config:
        return SamplingDefaults()
    given = {k: v for k, v in model.generation_config.to_diff_dict().items() if v is not None}
    try:
        return msgspec.convert(given, SamplingDefaults, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"generation_config.json of {config.model!r}: {error}. "
            "`use_generation_config: false` ignores its sampling settings"
        ) from None


def place_weights(
    model: Any, config: WorkerConfig, device: torch.device, share: Callable[[str, Tensor], Tensor]
) -> str:
    """Put this rank's `share` of each weight on the device, and return the whole's fingerprint."""
    settings, _ = PreTrainedConfig.get_config_dict(config.model, revision=config.revision)
    settings = {key: value for key, value in settings.items() if key not in _PROVENANCE}
    settings |= msgspec.to_builtins(sampling_defaults(model, config))  # ctx samples a token too
    fingerprint = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    try:
        for name, parameter in sorted(model.named_parameters()):
            if config.load_format == "dummy":
                whole = _dummy(name, parameter, deviation, device)
            else:
                whole = parameter.data.to(device)
            fingerprint.update(page_sums(whole))
            parameter.data = share(name, whole)
        model.to(device)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights of {config.model!r} do not fit on {device}") from error
    return fingerprint.hexdigest()[:32]


def _open(config: WorkerConfig, device: torch.device, attention: str) -> Any:
    if config.model.startswith(("/", ".", "~")) and not Path(config.model).is_dir():
        raise ValueError("there is no such folder")
    settings = AutoConfig.from_pretrained(
        config.model, revision=config.revision, trust_remote_code=False
    )
    if getattr(settings, "quantization_config", None):
        raise ValueError("quantized checkpoints are not supported")
    kind = _kind_of(settings)
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    else:
        dtype = (device.type == "cuda" and settings.dtype) or torch.float32
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    if config.load_format == "dummy":
        with no_init_weights():
            model = kind.from_config(settings, **options)
        model.tie_weights()
        model.generation_config = GenerationConfig.from_model_config(settings)
        with suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(
                config.model, revision=config.revision or "main"
            )
    else:
        loaded: Any = kind.from_pretrained(
            config.model,
            revision=config.revision,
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


def _kind_of(settings: PreTrainedConfig) -> Any:
    if type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(settings) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not settings.is_encoder_decoder:
        return AutoModelForImageTextToText  # given no images, it is its language model
    raise ValueError(f"{settings.model_type} is not a decoder-only language model")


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
