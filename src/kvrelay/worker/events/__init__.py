"""Tells routers what a worker has cached: ours on a stream, and others in their own formats."""

from kvrelay.worker.events.service import EventService, publisher_offset

__all__ = ["EventService", "publisher_offset"]
