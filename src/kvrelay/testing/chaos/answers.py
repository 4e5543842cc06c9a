"""The right answers, and the verdict on what a client got."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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

    def answer(prompt: list[int]) -> Case | str:
        try:
            reply = cluster.reference(prompt, max_tokens=_MAX_TOKENS, logprobs=2, timeout=600)
        except AssertionError as error:  # too long for this cluster, as a rule
            return str(error)
        tops = reply.body["choices"][0]["logprobs"]["top_logprobs"]
        clear = len(list(itertools.takewhile(is_clear, tops)))
        if not clear:
            return f"the top two logits are within {margin}"
        if clear < len(tops):
            reply = cluster.reference(prompt, max_tokens=clear, timeout=600)
        return Case(prompt, reply.tokens, reply.text)

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(answer, prompts))
    if cases := [case for case in answers if isinstance(case, Case)]:
        return cases
    raise KVRelayError(f"no prompt has an answer to compare with: {answers[0]}")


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
