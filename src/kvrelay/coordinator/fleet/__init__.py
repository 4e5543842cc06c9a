"""The workers: which there are, which serve, and which can be paired."""
