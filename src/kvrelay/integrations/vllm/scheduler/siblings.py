"""vLLM runs each prompt and each choice of a client's request as a request of its own: a sibling.

All siblings get the same `kv_transfer_params`, and the reply carries those of only one.
"""

import re

# vLLM's ids are [CHOICE_]cmpl-ID-PROMPT-RANDOM for completions, and [CHOICE_]ID-RANDOM otherwise.
_CHOICE = re.compile(r"\d+_(.+)", re.DOTALL)
_LATER_PROMPT = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}", re.DOTALL)


def is_later_prompt(key: str) -> bool:
    """Then no reply would carry its ticket."""
    return bool(_LATER_PROMPT.fullmatch(key))


def shared_by_choices(key: str) -> str | None:
    """The part of its id that all choices of a prompt have, if it is one of several."""
    choice = _CHOICE.fullmatch(key)
    return choice[1] if choice else None
