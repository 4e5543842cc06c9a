"""Which bytes go from where to where. Pure functions, with no Python work for each block."""
