"""Decides each step: which sequences get blocks, and what the model computes."""
