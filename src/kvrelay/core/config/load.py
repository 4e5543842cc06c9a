"""Makes a ClusterConfig of the cluster's YAML file and a command's flags."""

import difflib
import logging
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import msgspec

from kvrelay.core.config.foreign import FOREIGN_KEYS, ignore, translate
from kvrelay.core.config.schema import ClusterConfig, WorkerConfig
from kvrelay.core.config.tenants import TenantConfig
from kvrelay.core.config.yaml_file import read_settings
from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

SECTIONS = ("context_servers", "generation_servers")
Settings = Mapping[str, Any]


def load_config(path: str | Path | None = None, overrides: Settings | None = None) -> ClusterConfig:
    """The file's settings, if there is one, under `overrides`, which have the file's shape.

    A worker key at the top of `overrides` also beats the file's sections, as a flag should, and
    one that is None there counts as a flag that was not given.
    """
    written = read_settings(Path(path)) if path else {}
    config = _build(written, overrides or {}, str(path or "configuration"))
    sections = config.context_servers, config.generation_servers
    if any(each.pipeline_parallel_size > 1 and each.engine != "vllm" for each in sections):
        log.warning("ignoring pipeline_parallel_size, which only `engine: vllm` has")
    for section in sections if config.tls else ():
        _keep_from_the_clear(section)
    return config


def _keep_from_the_clear(section: WorkerConfig) -> None:
    """What TLS cannot cover."""
    events = section.kv_cache_config.kv_events_config
    endpoints = filter(None, [events.endpoint, events.replay_endpoint])
    if events.enable_kv_cache_events and not all(e.startswith("ipc://") for e in endpoints):
        events.enable_kv_cache_events = False
        log.warning(
            "kv_events_config stays off: ZMQ would carry prompts and salts in the clear, "
            "so with tls its endpoints must be ipc://"
        )
    if not (section.is_builtin or section.loads_connector):
        log.warning("tls does not cover the KV that another connector than kvrelay's moves")


def amend_config(config: ClusterConfig, overrides: Settings) -> ClusterConfig:
    """A copy of `config` under `overrides`, which are as for `load_config`."""
    return _build(msgspec.to_builtins(config), overrides, "configuration")


def _build(written: Settings, overrides: Settings, source: str) -> ClusterConfig:
    ignored: dict[str, Any] = {}
    flags = {key: value for key, value in overrides.items() if value is not None}
    from_file, from_caller = (_known(x, ClusterConfig, "", ignored) for x in (written, flags))
    settings = _merge(_inherit(from_file), _inherit(from_caller))
    try:
        config = msgspec.convert(settings, ClusterConfig, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        if place := _as_written(place.removesuffix("`"), [from_caller, from_file]):
            problem += f" (at {place})"
        raise ConfigError(f"{source}: {problem}") from None
    ignore(ignored, config.context_servers.engine)
    return config


def _fields(struct: type) -> dict[str, tuple[Any, ...]]:
    """Each key that may stand in `struct`, with the types or the choices that it may hold."""
    fields = _fields(WorkerConfig) if struct is ClusterConfig else {}
    for field in msgspec.structs.fields(struct):
        fields[field.name] = (field.type, *typing.get_args(field.type))
    return fields


def _known(settings: Settings, struct: type, where: str, ignored: dict[str, Any]) -> dict[str, Any]:
    """`settings` without its foreign keys, which go to `ignored`.

    A null stays where the key can be unset, so that it beats what a section inherits. Any other
    null is a key that was left empty.
    """
    fields, known = _fields(struct), {}
    for key, value in translate(settings, struct, where).items():
        if key in fields:
            inner = next((kind for kind in fields[key] if hasattr(kind, "__struct_fields__")), None)
            if inner is TenantConfig and isinstance(value, Mapping):
                known[key] = {str(name): _tenant(name, own) for name, own in value.items()}
            elif inner and isinstance(value, Mapping):
                known[key] = _known(value, inner, f"{where}{key}.", ignored)
            elif value is not None or NoneType in fields[key]:
                known[key] = _respelt(value, fields[key])
        elif key in FOREIGN_KEYS.get(struct, ()):
            ignored[f"{where}{key}"] = value
        else:
            (nearest,) = difflib.get_close_matches(str(key), fields, n=1, cutoff=0)
            raise ConfigError(f"unknown setting {where}{key}; the nearest is {where}{nearest}")
    return known


def _tenant(name: object, written: Any) -> dict[str, Any]:
    """Checked by itself, since msgspec's errors leave a mapping's keys out."""
    where = f"tenants.{name}"
    if not isinstance(written, Mapping):
        raise ConfigError(f"{where} must hold settings, such as api_key_env")
    known = _known(written, TenantConfig, f"{where}.", {})
    try:
        msgspec.convert(known, TenantConfig, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$")
        raise ConfigError(f"{problem} (at {where}{key.removesuffix('`')})") from None
    return known


def _respelt(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Allow a choice in capitals, and a padded number such as 08000, which is text to YAML."""
    if not isinstance(value, str) or str in kinds:
        return value
    if value.isdecimal():
        return value.lstrip("0") or "0"
    return value.lower() if value.lower() in kinds else value


def _inherit(settings: Settings) -> Settings:
    inherited = {k: v for k, v in settings.items() if k in WorkerConfig.__struct_fields__}
    return _merge(dict.fromkeys(SECTIONS, inherited), settings)


def _merge(base: Settings, over: Settings) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_nest else value
    return merged


def _as_written(place: str, layers: Sequence[Settings]) -> str:
    """Where the user wrote the value that ended up at `place`: a section may have inherited it."""
    section, _, inherited = place.partition(".")
    if section in SECTIONS:
        for settings in layers:
            if _holds(settings, place):
                return place
            if inherited and _holds(settings, inherited):
                return inherited
        return inherited
    return place


def _holds(settings: Any, place: str) -> bool:
    for key in re.sub(r"\[.*", "", place).split("."):
        if not isinstance(settings, Mapping) or key not in settings:
            return False
        settings = settings[key]
    return True
