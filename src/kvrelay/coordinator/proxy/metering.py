"""Counts the tokens of a tenant's request, for its share of the queue and for its metrics."""

from kvrelay.coordinator.observe.tenants import TenantMetrics
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer


def count_tokens(
    choices: list[ClientRequest],
    n: int,
    timelines: list[Timeline],
    answer: Answer,
    metrics: TenantMetrics,
) -> None:
    """Once it is over. A prompt counts once for its `n` choices, and a failure counts for nothing.

    Where the engine has given no counts, each event of the stream passes for a token.
    """
    standing, prompt, completion = choices[0].standing, 0, 0
    assert standing.tenant
    for request, timeline in zip(choices, timelines, strict=True):
        if not timeline.attempts or timeline.outcome not in ("ok", "cancelled"):
            continue
        if request.choice % n == 0:
            counted = timeline.usage or timeline.prefilled
            prompt += counted.prompt_tokens if counted else _guess_prompt(request)
        if timeline.usage:
            completion += timeline.usage.completion_tokens
        elif answer.events_sent:
            completion += answer.events_sent // len(choices) - (timeline.outcome == "ok")  # [DONE]
    metrics.count_tokens(standing.tenant.name, prompt, completion)
    # Nobody knows how far an abandoned whole reply had come, so it stays charged as a typical one.
    if answer.stream or all(timeline.outcome != "cancelled" for timeline in timelines):
        standing.settle(prompt + completion, len(choices))


def _guess_prompt(request: ClientRequest) -> int:
    """An image's bytes say nothing of its tokens."""
    return len(request.tokens) if request.media else request.likely_tokens
