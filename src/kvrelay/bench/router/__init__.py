"""`kvrelay bench router`: hit rate and time to first token on a trace, beside other policies."""
