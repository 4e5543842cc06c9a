"""Picks the worker for a leg. It is synchronous, and takes the time as an argument."""

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import Route, Router

__all__ = ["Candidate", "Prompt", "Route", "Router"]
