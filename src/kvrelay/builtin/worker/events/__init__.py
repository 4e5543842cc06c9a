"""Tells other projects' routers what a worker has cached, in their own formats."""
