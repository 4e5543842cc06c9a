"""vLLM runs each prompt and each choice of a client's request as a request of its own: a sibling.

All siblings get the same `kv_transfer_params`, and the reply carries those of only one.
"""

import re
from typing import Any

from kvrelay.core.recent import Recent
from kvrelay.core.ticket import Ticket

# vLLM's ids are [CHOICE_]cmpl-ID-PROMPT-RANDOM for completions, and [CHOICE_]ID-RANDOM otherwise.
_CHOICE = re.compile(r"\d+_(.+)", re.DOTALL)
_LATER_PROMPT = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}", re.DOTALL)


def is_later_prompt(key: str) -> bool:
    """Then no reply would carry its ticket."""
    return bool(_LATER_PROMPT.fullmatch(key))


class Siblings:
    def __init__(self) -> None:
        self._replies = Recent[str, dict[str, Any]]()  # by the id that a request's choices share
        self._collectors = Recent[str, str]()  # by transfer id

    def first(self, key: str, reply: dict[str, Any]) -> dict[str, Any]:
        """The `kv_transfer_params` that stand for all choices of this prompt."""
        choice = _CHOICE.fullmatch(key)
        return self._replies.setdefault(choice[1], reply) if choice else reply

    def collector(self, ticket: Ticket, key: str) -> str:
        """The request that answers for the ticket: this one, unless another has come first."""
        return self._collectors.setdefault(ticket.transfer_id, key)
