"""`kvrelay bench serve`: latency with the hand-off, beside the same workers used plainly."""
