"""Runs a model on the paged pool: the scheduler decides each step, and the runner computes it."""
