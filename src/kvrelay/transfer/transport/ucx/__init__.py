"""All of UCX. Nothing outside this folder calls it."""
