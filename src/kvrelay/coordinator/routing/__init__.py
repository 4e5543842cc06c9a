"""Picks the worker for a leg. It is synchronous, and takes the time as an argument."""
