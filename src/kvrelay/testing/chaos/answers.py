"""The right answers, and the verdict on what a client got."""

import itertools
from collections.abc import Collection, Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from kvrelay.core.errors import KVRelayError, Overloaded
from kvrelay.testing.chaos.traffic import EDGES, Messages
from kvrelay.testing.client import UNREACHABLE, Call, Json, Reply
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server

Outcome = Literal["ok", "refused", "failed", "abandoned", "wrong", "hung"]

_MAX_TOKENS = 16
_LONG_ANSWER = 256


@dataclass(frozen=True)
class ChaosCase:
    prompt: list[int]
    tokens: list[int]
    text: str
    ties: Container[int] = ()  # the places at which rounding may choose another token

    def may_begin_with(self, tokens: list[int]) -> bool:
        pairs = enumerate(zip(tokens, self.tokens, strict=False))
        parting = next((place for place, (ours, right) in pairs if ours != right), None)
        return len(tokens) <= len(self.tokens) and (parting is None or parting in self.ties)

    def send(
        self,
        server: Server,
        request_id: str,
        patience: float,
        salt: str | None,
        stream: bool = False,
    ) -> Call:
        return server.send(
            self.prompt,
            request_id=request_id,
            timeout=patience,
            max_tokens=len(self.tokens),
            cache_salt=salt,
            stream=stream,
        )


def make_cases(
    cluster: Cluster, prompts: Collection[Messages], margin: float
) -> dict[Messages, ChaosCase]:
    """One worker's answers, each cut before the first token that rounding could change."""
    cases: dict[Messages, ChaosCase] = {}
    problems = []

    def answer(messages: Messages) -> ChaosCase | str:
        prompt: list[int] = []
        for turn, message in enumerate(messages):
            earlier = cases.get(messages[:turn])
            prompt += [*(earlier.tokens if earlier else ()), *message]
        try:
            reply, ties = _reference(cluster, prompt, _MAX_TOKENS, margin)
        except AssertionError as error:  # too long for this cluster, as a rule
            return str(error)
        if 0 in ties:
            return f"the top two logits are within {margin}"
        if ties:
            reply = cluster.reference(prompt, max_tokens=ties[0], timeout=600)
        return ChaosCase(prompt, reply.tokens, reply.text)

    with ThreadPoolExecutor(8) as threads:
        for _, group in itertools.groupby(sorted(prompts, key=len), len):  # turn by turn
            alike = list(group)
            for messages, case in zip(alike, threads.map(answer, alike), strict=True):
                if isinstance(case, ChaosCase):
                    cases[messages] = case
                else:
                    problems.append(case)
    if not cases:
        raise KVRelayError(f"no prompt has an answer to compare with: {problems[0]}")
    return cases


def make_long_case(cluster: Cluster, margin: float) -> ChaosCase:
    """An answer that lasts until it is struck, and so cannot be cut before its first tie."""
    prompt = list(EDGES[1][0])
    reply, ties = _reference(cluster, prompt, _LONG_ANSWER, margin)
    return ChaosCase(prompt, reply.tokens, reply.text, ties)


def _reference(
    cluster: Cluster, prompt: list[int], tokens: int, margin: float
) -> tuple[Reply, list[int]]:
    def is_clear(top: Json) -> bool:
        best = sorted(top.values(), reverse=True)
        return len(best) > 1 and best[0] - best[1] >= margin

    reply = cluster.reference(prompt, max_tokens=tokens, logprobs=2, timeout=600)
    tops = reply.body["choices"][0]["logprobs"]["top_logprobs"]
    return reply, [place for place, top in enumerate(tops) if not is_clear(top)]


def judge(call: Call, case: ChaosCase | None) -> tuple[Outcome, str]:
    """Read the reply. Even one that fails must be right as far as it goes.

    A request with no `case` may get any answer, or be told that it is past a limit.
    """
    tokens: list[int] = []
    try:
        for event in call.events():
            for choice in event.get("choices", ()) if isinstance(event, dict) else ():
                tokens += choice.get("token_ids") or ()
            if case and not case.may_begin_with(tokens):
                return "wrong", f"streamed {tokens}, not {case.tokens}"
        reply = call.reply()
    except TimeoutError:
        return "hung", "the coordinator fell silent"
    except UNREACHABLE as error:
        return ("abandoned", "") if call.abandoned else ("failed", type(error).__name__)
    finally:
        call.close()
    if not case and reply.status in (200, 400, 413):
        return "ok", ""
    if not case or reply.error or reply.status != 200:
        code = reply.code or f"HTTP {reply.status}"
        return "refused" if code == Overloaded.code else "failed", code
    if (reply.tokens, reply.text) == (case.tokens, case.text):
        return "ok", ""
    has_parted = tokens != case.tokens and len(tokens) == len(case.tokens)  # at a tie
    if has_parted and "[DONE]" in reply.events:
        return "ok", ""
    if reply.body is None and "[DONE]" not in reply.events:
        return ("abandoned", "") if call.abandoned else ("failed", "the stream broke off")
    return "wrong", f"got {reply.tokens} {reply.text!r}, not {case.tokens} {case.text!r}"


def attempts_of(cluster: Cluster, request_id: str) -> list[str]:
    """Each failed attempt that the coordinator remembers of a request, in words."""
    try:
        timelines = cluster.coordinator.get("/perf_metrics?failed=1", timeout=10).ok().body
    except (*UNREACHABLE, AssertionError):
        return []
    names = {worker.url.partition("://")[2]: worker.name for worker in cluster.workers}

    def describe(failure: Json) -> str:
        urls: list[str] = [failure[role] for role in ("ctx", "gen") if failure[role]]
        path = " to ".join(names.get(url, url) for url in urls)
        return f"at {failure['at_ms']:.0f} ms, {path or 'unrouted'}: {failure['message']}"

    own = (timeline for timeline in timelines if timeline["request_id"] == request_id)
    return [describe(failure) for timeline in own for failure in timeline["failures"]]
