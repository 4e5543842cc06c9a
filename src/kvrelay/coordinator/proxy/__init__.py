"""Passes a client's request to the workers and their replies back, for every engine."""
