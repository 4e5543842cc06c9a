"""Real clusters for tests, and the faults to try on them."""

from kvrelay.launch.server import wait_until
from kvrelay.testing.client import Call, Reply
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.models import default_model
from kvrelay.testing.server import Server

__all__ = ["Call", "Cluster", "Reply", "Server", "default_model", "wait_until"]
