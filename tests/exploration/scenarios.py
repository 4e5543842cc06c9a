"""What the callers set out to do. The world decides in which order, and what goes wrong."""

from typing import NamedTuple

# On one host the receiver maps the lease table. Over RDMA a read needs nothing of the sender, and
# over TCP it is served only while the sender is not stopped in the middle of a step.
LINKS = "one host", "rdma", "tcp"


class Offer(NamedTuple):
    """Block i holds `prompt[: i + 1]`, so prompts that begin alike can share blocks.

    An offer waits until each of its blocks is free, or holds what it needs.
    """

    prompt: str
    blocks: tuple[int, ...]
    streamed: bool = False  # the ticket goes out before prefill, and then a block at a time


class Claim(NamedTuple):
    offer: int
    receiver: int = 1  # process 0 is the sender
    prompt: str | None = None  # where it is not the offer's


class Scenario(NamedTuple):
    offers: tuple[Offer, ...]
    claims: tuple[Claim, ...]
    has_kernels: bool = False  # each caller's kernels end some time after its call


_ONE = (Offer("ab", (0, 1)),)
_STREAMED = (Offer("ab", (0, 1), streamed=True),)

SCENARIOS = {
    "one transfer": Scenario(_ONE, (Claim(0),)),
    "sent during prefill": Scenario(_STREAMED, (Claim(0),)),
    "behind kernels": Scenario(_STREAMED, (Claim(0),), has_kernels=True),
    "ticket used twice": Scenario(_ONE, (Claim(0), Claim(0))),
    "ticket at two receivers": Scenario(_ONE, (Claim(0), Claim(0, receiver=2))),
    "ticket for another prompt": Scenario(_ONE, (Claim(0), Claim(0, prompt="xy"))),
    "blocks reused": Scenario((*_ONE, Offer("cd", (0, 1))), (Claim(0), Claim(1))),
    "prefix shared": Scenario((*_ONE, Offer("ac", (0, 2))), (Claim(0), Claim(1))),
    "blocks reused, two receivers": Scenario(
        (*_ONE, Offer("cd", (0, 1))), (Claim(0), Claim(1, receiver=2))
    ),
}

# The most faults in a run, for scripts/test and for scripts/soak.
QUICK = dict.fromkeys(SCENARIOS, 0) | {"one transfer": 2}
DEEP = dict.fromkeys(SCENARIOS, 1) | {"one transfer": 4}
