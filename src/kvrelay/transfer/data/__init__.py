"""What each rank does with its pool: a sender's serves reads, and a receiver's makes them.

It does as rank 0's state machine commands, and decides nothing about leases.
"""
