"""The router's picture of the workers' caches."""

from kvrelay.coordinator.index.blocks import BlockIndex, Lookup
from kvrelay.coordinator.index.directory import Directory
from kvrelay.coordinator.index.feed import EventFeed, StreamError

__all__ = ["BlockIndex", "Directory", "EventFeed", "Lookup", "StreamError"]
