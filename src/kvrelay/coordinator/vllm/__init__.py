"""Workers that are vLLM servers: how they are followed, indexed and given their legs."""

from kvrelay.coordinator.vllm.legs import VllmLegs
from kvrelay.coordinator.vllm.member import VllmMember

__all__ = ["VllmLegs", "VllmMember"]
