"""The right answers, and the verdict on what a client got."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvrelay.core.errors import KVRelayError
from kvrelay.testing.client import UNREACHABLE, Call, Json
from kvrelay.testing.cluster import Cluster

Outcome = Literal["ok", "failed", "abandoned", "wrong", "hung"]

_MAX_TOKENS = 16


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    tokens: list[int]
    text: str


def make_cases(cluster: Cluster, prompts: Sequence[list[int]], margin: float) -> list[Case]:
    """One worker's answers, each cut before the first token that rounding could change."""

    def is_clear(top: Json) -> bool:
        best = sorted(top.values(), reverse=True)
        return len(best) > 1 and best[0] - best[1] >= margin

    cases, refusal = [], f"none has a margin of {margin} between its top two logits"
    for prompt in prompts:
        try:
            reply = cluster.reference(prompt, max_tokens=_MAX_TOKENS, logprobs=2)
        except AssertionError as error:  # too long for this cluster, as a rule
            refusal = str(error)
            continue
        tops = reply.body["choices"][0]["logprobs"]["top_logprobs"]
        if clear := len(list(itertools.takewhile(is_clear, tops))):
            reply = cluster.reference(prompt, max_tokens=clear) if clear < len(tops) else reply
            cases.append(Case(prompt, reply.tokens, reply.text))
    if not cases:
        raise KVRelayError(f"no prompt has an answer to compare with: {refusal}")
    return cases


def judge(call: Call, case: Case) -> tuple[Outcome, str]:
    """Read the reply. Even one that fails must be right as far as it goes."""
    tokens: list[int] = []
    try:
        for event in call.events():
            for choice in event.get("choices", ()) if isinstance(event, dict) else ():
                tokens += choice.get("token_ids") or ()
            if tokens != case.tokens[: len(tokens)]:
                return "wrong", f"streamed {tokens}, not {case.tokens}"
        reply = call.reply()
    except TimeoutError:
        return "hung", "the coordinator fell silent"
    except UNREACHABLE as error:
        return ("abandoned", "") if call.abandoned else ("failed", type(error).__name__)
    finally:
        call.close()
    if reply.error or reply.status != 200:
        return "failed", reply.code or f"HTTP {reply.status}"
    if (reply.tokens, reply.text) == (case.tokens, case.text):
        return "ok", ""
    if reply.body is None and "[DONE]" not in reply.events:
        return ("abandoned", "") if call.abandoned else ("failed", "the stream broke off")
    return "wrong", f"got {reply.tokens} {reply.text!r}, not {case.tokens} {case.text!r}"
