"""Workers that run kvrelay's own engine. Each choice of a request is a hand-off of its own."""
