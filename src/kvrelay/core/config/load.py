"""Reads the cluster's YAML file into a ClusterConfig."""

import difflib
import logging
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from kvrelay.core.config.foreign import FOREIGN_KEYS
from kvrelay.core.config.schema import ClusterConfig, WorkerConfig
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

SECTIONS = ("context_servers", "generation_servers")
Settings = Mapping[str, Any]


def load_config(path: str | Path | None = None, overrides: Settings | None = None) -> ClusterConfig:
    """The file's settings, if there is one, under `overrides`, which have the file's shape.

    A worker key at the top of `overrides` also beats the file's sections, as a flag should.
    """
    ignored: list[str] = []
    layers = [_read(Path(path)) if path else {}, overrides or {}]
    from_file, from_caller = (_inherit(_known(x, ClusterConfig, "", ignored)) for x in layers)
    if ignored:
        log.warning("ignoring TensorRT-LLM settings that do not apply here: %s", ", ".join(ignored))
    try:
        return msgspec.convert(_merge(from_file, from_caller), ClusterConfig, strict=False)
    except msgspec.ValidationError as error:
        problem = re.sub(r" - at `\$\.(.*)`", r" (at \1)", str(error))
        raise ConfigError(f"{path or 'configuration'}: {problem}") from None


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a setting in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold `key: value` settings")
    return settings


def _fields(struct: type) -> dict[str, Any]:
    """Each key that may stand in `struct`, with the struct that it holds, or None."""
    fields = _fields(WorkerConfig) if struct is ClusterConfig else {}
    for field in msgspec.structs.fields(struct):
        kinds = (field.type, *typing.get_args(field.type))
        fields[field.name] = next((k for k in kinds if hasattr(k, "__struct_fields__")), None)
    return fields


def _known(settings: Settings, struct: type, where: str, ignored: list[str]) -> dict[str, Any]:
    """`settings` without its foreign keys, which go to `ignored`, and without its empty ones."""
    fields, known = _fields(struct), {}
    for key, value in settings.items():
        if key in FOREIGN_KEYS.get(struct, ()):
            ignored.append(f"{where}{key}")
        elif key not in fields:
            (nearest,) = difflib.get_close_matches(str(key), fields, n=1, cutoff=0)
            raise ConfigError(f"unknown setting {where}{key}; the nearest is {where}{nearest}")
        elif fields[key] and isinstance(value, Mapping):
            known[key] = _known(value, fields[key], f"{where}{key}.", ignored)
        elif value is not None:
            known[key] = value
    return known


def _inherit(settings: Settings) -> Settings:
    inherited = {k: v for k, v in settings.items() if k in WorkerConfig.__struct_fields__}
    return _merge(dict.fromkeys(SECTIONS, inherited), settings)


def _merge(base: Settings, over: Settings) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_nest else value
    return merged
