"""Real clusters for tests, and the faults to try on them."""

from kvrelay.launch.client import Call, Reply
from kvrelay.launch.polling import wait_until
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server
from kvrelay.testing.tiny import default_model

__all__ = ["Call", "Cluster", "Reply", "Server", "default_model", "wait_until"]
