"""`kvrelay plan`: how many workers some traffic needs, and whether the hand-off pays for it."""
