"""How each engine spells its legs."""

from kvrelay.coordinator.dialects.builtin import BuiltinDialect
from kvrelay.coordinator.dialects.sglang.dialect import SglangDialect
from kvrelay.coordinator.dialects.vllm.dialect import VllmDialect
from kvrelay.coordinator.proxy.dialect import Dialect

# By `engine`.
DIALECTS: dict[str, type[Dialect]] = {
    "kvrelay": BuiltinDialect,
    "vllm": VllmDialect,
    "sglang": SglangDialect,
}
