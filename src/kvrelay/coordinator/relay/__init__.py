"""A request's way through the queue and its attempts."""
