"""The lease protocol, as state machines that do no I/O.

Events come in as method calls. Messages leave through each link's wire, and commands through each
rank's callable. docs/architecture.md follows one transfer through them.
"""
