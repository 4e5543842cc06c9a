"""kvrelay's own engine."""
