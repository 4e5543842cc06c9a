"""Starts a cluster's processes on this host: what `kvrelay up` and `kvrelay.testing` share."""
