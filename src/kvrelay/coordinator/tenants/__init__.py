"""The teams that share a cluster: their keys, their limits and their turns in the queue."""
