"""The router's picture of the workers' caches."""
