"""What recent prompts show: how busy the workers are, how bursty the load, and what is hot."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from kvrelay.coordinator.routing.candidate import Candidate

_PROMPTS_REMEMBERED = 64
_HOT_PROMPTS = 4  # a prefix is hot if so many of those share it
_WORKERS_SAMPLED = 16
_BURST_GAP = 0.1  # of the mean time between prompts


class Traffic:
    def __init__(self) -> None:
        self.utilisation = 0.0  # how often a prompt finds a worker busy
        self.burstiness = 0.0  # how often a prompt comes right after another
        self._times: deque[float] = deque(maxlen=_PROMPTS_REMEMBERED)
        self._prompts: deque[list[int]] = deque(maxlen=_PROMPTS_REMEMBERED)

    def add(self, keys: list[int], workers: Sequence[Candidate], now: float) -> None:
        """Note a prompt, and the workers as it found them. Only the first few are looked at."""
        in_burst = False
        if self._times:
            mean_gap = (now - self._times[0]) / len(self._times)
            in_burst = now - self._times[-1] <= _BURST_GAP * mean_gap
            self.burstiness += (in_burst - self.burstiness) / _PROMPTS_REMEMBERED
        self._times.append(now)
        if not (in_burst and keys == self._prompts[-1]):  # a request's choices count as one
            self._prompts.append(keys)
        sample = workers[:_WORKERS_SAMPLED]
        busy = sum(worker.requests + worker.foreign.requests > 0 for worker in sample)
        self.utilisation += (busy / len(sample) - self.utilisation) / _PROMPTS_REMEMBERED

    def hot_blocks(self, keys: list[int]) -> int:
        """How many of a prompt's leading blocks are hot."""

        def is_cold(block: int) -> bool:
            theirs = [other[block] for other in self._prompts if block < len(other)]
            return theirs.count(keys[block]) < _HOT_PROMPTS

        if not keys or is_cold(0):
            return 0
        return bisect_left(range(len(keys)), True, lo=1, key=is_cold)
