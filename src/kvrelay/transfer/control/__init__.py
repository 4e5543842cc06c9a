"""The connections that carry messages: between a sender and a receiver, and between ranks."""
