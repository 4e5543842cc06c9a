"""One ctx or gen process: joins the HTTP front, the engine and the transfer."""

from kvrelay.worker.process import serve

__all__ = ["serve"]
