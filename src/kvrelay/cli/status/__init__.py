"""`kvrelay status`: a cluster at a glance, as its coordinator sees it."""
