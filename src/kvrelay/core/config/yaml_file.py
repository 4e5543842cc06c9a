"""Reads a YAML file as its author meant it, where PyYAML would lose or change a value."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from kvrelay.core.errors import ConfigError

log = logging.getLogger(__name__)

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_STR, _DATE = "tag:yaml.org,2002:str", "tag:yaml.org,2002:timestamp"
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*$")
_TEXT_KEYS = "revision", "tokenizer_revision", "internal_request_auth_key"  # may look like numbers


def read_settings(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:  # ValueError: a date that is none
        raise ConfigError(f"cannot read {path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"cannot read {path}: it is nested too deeply") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold `key: value` settings")
    return settings


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Sees each mapping once, as it is written: merge keys have not been expanded yet."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if key.value in _TEXT_KEYS and value.tag in (_INT, _FLOAT, _DATE):
                value.tag = _STR
            if str(key.value) in seen:  # PyYAML would keep the last, and drop a setting in silence
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        node.value = [(key, self._without_colons(key, value)) for key, value in node.value]
        return node

    def _without_colons(self, key: yaml.Node, value: yaml.Node) -> yaml.Node:
        """YAML 1.1 reads 1:30 as 90. That is a time in seconds, and most of ours are in ms."""
        is_time = value.tag in (_INT, _FLOAT) and ":" in value.value
        if not (is_time and isinstance(value, yaml.ScalarNode)):
            return value
        number: float = self.construct_yaml_float(value)
        if str(key.value).endswith("_ms"):
            number = round(1000 * number)
        number = int(number) if number == int(number) else number
        line = key.start_mark.line + 1
        log.warning("line %d: reading `%s: %s` as %s", line, key.value, value.value, number)
        return yaml.ScalarNode(_INT if isinstance(number, int) else _FLOAT, str(number))

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Leading zeros are padding, as in YAML 1.2. YAML 1.1 takes them to mean octal."""
        if _DECIMAL.match(node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)


_Loader.add_constructor(_INT, _Loader.construct_integer)
