"""Connectors that give other engines kvrelay's hand-off."""
