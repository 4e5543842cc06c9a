"""The harm that one more prefill, or one more stream, would do on a worker as it is now."""

import math
from typing import NamedTuple

from kvrelay.coordinator.routing.flexible.harm import Harm
from kvrelay.coordinator.routing.flexible.workload import Workload

_MOST_SHARE = 0.8  # even among endless prefills, streams advance and few prompts wait for each
_LATER = 0.35  # of a step's tokens: those of later prompts, in a queued one's last step
_SHORT = 0.33  # of replies are taken to have this share of the usual length, and to feel a pause
_HARM_TO_PREFILLS = 0.15  # of a stream, on a worker that prefills all the time
_COMFORT = 0.72  # of the time that a token may take, and of the batch: then a worker counts as full
_LINK_WAIT_HARM = 2  # if a hand-off waited for others as long as a first token may take


class Usual(NamedTuple):
    """Of recent requests. No client tells how long its reply will be."""

    output_tokens: float = 256
    prefill_seconds: float = 0


class Outlook:
    """Each harm is the request's own, and what it adds to that of others."""

    def __init__(self, workload: Workload, usual: Usual, harm: Harm, now: float) -> None:
        self._workload, self._usual, self._harm = workload, usual, harm
        self.costs = costs = workload.costs
        self.streams = streams = workload.streams + workload.foreign_streams
        self._tokens = workload.prompt_tokens + workload.foreign_tokens
        self.wait = workload.backlog(now) + workload.foreign_prefills * usual.prefill_seconds
        context = self._tokens + streams * usual.output_tokens / 2
        self._step = costs.step + costs.decode(streams, context)
        self.prefill_share = workload.prefill_share(now)
        self._share = min(_MOST_SHARE, self.prefill_share)
        self._followers = self._share / (1 - self._share)
        room = max(_COMFORT * harm.tpot - costs.step, costs.step / 10)
        self.fullness = max(
            (self._step - costs.step) / room, streams / (_COMFORT * workload.max_streams)
        )
        self.harm_of_load = _LINK_WAIT_HARM * workload.link_wait(now) / harm.ttft
        self.stream_price = 0.0  # what its line loses if a stream keeps prefills off this worker

    def time_to_prefill(self, cached: int, length: int) -> float:
        later = min(self.wait, _LATER * self._workload.step_tokens * self.costs.per_prompt_token)
        steps = self._steps(length - cached)
        return self.wait + self.prefill_seconds(cached, length) + steps * self._step + later

    def prefill_seconds(self, cached: int, length: int) -> float:
        """What it adds to the steps that it is in."""
        steps = self._steps(length - cached)
        return self.costs.prefill(cached, length) + steps * self.costs.per_prefill_step

    def _steps(self, tokens: int) -> int:
        return max(1, math.ceil(tokens / self._workload.step_tokens))

    def harm_to_others(self, cached: int, length: int) -> float:
        """Of a prefill: it pauses the streams, and the prompts that come next wait behind it."""
        harm, seconds, usual = self._harm, self.prefill_seconds(cached, length), self._usual
        theirs = self.wait + usual.prefill_seconds
        to_followers = self._followers * (harm.of_ttft(theirs + seconds) - harm.of_ttft(theirs))
        if not self.streams:
            return to_followers
        tpot = self._step / (1 - self._share)
        chunk = seconds * min(1, self._workload.step_tokens / (length - cached))
        paused = tpot + seconds / (_SHORT * usual.output_tokens)
        to_each = _SHORT * (harm.of_tpot(paused) - harm.of_tpot(tpot))
        to_each += harm.of_gap(self._step + chunk) - harm.of_gap(self._step)
        return to_followers + self.streams * to_each

    def harm_of_stream(self, length: int) -> float:
        """It shares each step with the others, or else waits for one of them to end."""
        harm, workload, streams = self._harm, self._workload, self.streams
        output, free = self._usual.output_tokens, 1 - self._share
        before = self._step / free
        after = before + self.costs.decode(1, length + output / 2) / free
        total = (streams + 1) * harm.of_tpot(after) - streams * harm.of_tpot(before)
        total += self._share * (
            _HARM_TO_PREFILLS + harm.of_gap(self._step + self._usual.prefill_seconds)
        )
        tokens = self._tokens + length + (streams + 1) * output
        excess = max((streams + 1) / workload.max_streams, tokens / workload.pool_tokens) - 1
        if streams and excess > 0:
            total += excess + harm.of_ttft((excess + 1 / streams) * output * before)
        return total + self.stream_price
