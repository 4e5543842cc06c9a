"""Times vLLM's steps, of which it schedules one while another runs."""

from collections import deque
from time import monotonic

from kvrelay.integrations.vllm.scheduler.prompts import VllmRequest, prompt_left
from kvrelay.node.steps import StepShape, TimedStep


class StepClock:
    def __init__(self) -> None:
        self._running: deque[tuple[int, float, StepShape]] = deque()
        self._timed: list[TimedStep] = []
        self._last_end = 0.0

    def begin(self, step: int, shape: StepShape) -> None:
        if any(shape):
            self._running.append((step, monotonic(), shape))

    def end(self, step: int) -> None:
        """A step's own time starts when the one before it has ended."""
        while self._running and self._running[0][0] <= step:
            number, began, shape = self._running.popleft()
            now = monotonic()
            if number == step:
                self._timed.append(TimedStep(now - max(began, self._last_end), shape))
            self._last_end = now

    def take(self) -> list[TimedStep]:
        timed, self._timed = self._timed, []
        return timed


def row_of(request: VllmRequest, scheduled: int) -> tuple[int, int]:
    """A sequence that decodes counts as one token, however many are drafted for it."""
    return request.num_computed_tokens, scheduled if prompt_left(request) else 1
