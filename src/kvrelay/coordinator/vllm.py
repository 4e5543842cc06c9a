"""The names that were released here. The code is in `kvrelay.coordinator.engines.vllm`."""

from kvrelay.coordinator.engines.vllm.engine import VllmEngine as VllmLegs
from kvrelay.coordinator.engines.vllm.member import VllmMember

__all__ = ["VllmLegs", "VllmMember"]
