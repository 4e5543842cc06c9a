"""How each engine spells its legs."""

from kvrelay.coordinator.dialects.builtin import BuiltinDialect
from kvrelay.coordinator.dialects.vllm.dialect import VllmDialect
from kvrelay.coordinator.proxy.dialect import Dialect

DIALECTS: dict[str, type[Dialect]] = {"kvrelay": BuiltinDialect, "vllm": VllmDialect}  # by `engine`
