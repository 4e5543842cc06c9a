"""Computes a step: a Hugging Face model on the paged pool, over one rank or several."""
