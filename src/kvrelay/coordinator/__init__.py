"""The coordinator: pairs a ctx with a gen for each request, and relays the answer."""

from kvrelay.coordinator.processes import serve

__all__ = ["serve"]
