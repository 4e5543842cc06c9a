"""Tells routers what a worker has cached: ours on a stream, and others in their own formats."""
