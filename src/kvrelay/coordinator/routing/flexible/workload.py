"""One worker's prefills and streams, for a router that gives it both."""

import math

from kvrelay.core.costs import USUAL_COSTS, StepCosts
from kvrelay.core.events import Load, WorkerStatus

_SHARE_STEPS = 400  # how far back the share of prefill looks


class Workload:
    """A stream is a reply that the worker decodes, whether or not its client gets it in pieces."""

    def __init__(self) -> None:
        # What the worker tells.
        self.costs: StepCosts = USUAL_COSTS
        self.max_streams = self.step_tokens = self.pool_tokens = math.inf
        self.reported_share = 0.0  # of prefill, other routers' included
        self.foreign_streams = self.foreign_tokens = self.foreign_prefills = 0
        # What this router has sent it.
        self.streams = self.prompt_tokens = 0  # the streams' prompts
        self._prefills: dict[object, float] = {}  # the seconds of each that may be open, in order
        self._free_at = self._link_free_at = self._share_at = -math.inf
        self._share = 0.0

    def hear(self, status: WorkerStatus, foreign: Load) -> None:
        """Of other routers' requests, those that its last step did not decode are prefills."""
        work = status.work
        self.costs, self.reported_share = work.costs or USUAL_COSTS, work.prefill_share
        self.max_streams = status.max_batch_size
        self.step_tokens = status.max_num_tokens or math.inf
        self.pool_tokens = status.pool_tokens or math.inf
        self.foreign_streams = min(foreign.requests, max(0, work.sequences - self.streams))
        self.foreign_prefills = foreign.requests - self.foreign_streams
        self.foreign_tokens = work.context_tokens * self.foreign_streams // max(1, work.sequences)

    def prefill_seconds(self, start: int, stop: int) -> float:
        """What these tokens add to a prompt's prefill, their share of its steps included."""
        step = self.costs.step + self.costs.per_prefill_step
        return self.costs.prefill(start, stop) + step * (stop - start) / self.step_tokens

    def backlog(self, now: float) -> float:
        """How long this router's prefills will yet take."""
        return max(0.0, self._free_at - now)

    def link_wait(self, now: float) -> float:
        """How long this router's hand-offs to it will yet take to copy."""
        return max(0.0, self._link_free_at - now)

    def add_copy(self, seconds: float, now: float) -> None:
        self._link_free_at = now + self.link_wait(now) + seconds

    def prefill_share(self, now: float) -> float:
        """Of its recent time. That counts the backlog, so it can be more than 1."""
        return max(self._own_share(now), self.reported_share)

    def add_prefill(self, leg: object, seconds: float, now: float) -> None:
        """Without news of it, it is taken to end in its time."""
        self._prefills[leg] = seconds
        self._set_backlog(self.backlog(now) + seconds, now)

    def end_prefill(self, leg: object, now: float) -> None:
        """Only the prefills that were added after that one are left."""
        if leg in self._prefills:
            while leg in self._prefills:
                del self._prefills[next(iter(self._prefills))]
            self._free_at = now + sum(self._prefills.values())

    def forget_prefill(self, leg: object, now: float) -> None:
        """Its leg has ended, and may never have run: a worker refuses a huge prompt at once."""
        if self._prefills.pop(leg, None):
            self._set_backlog(min(self.backlog(now), sum(self._prefills.values())), now)

    def _set_backlog(self, seconds: float, now: float) -> None:
        added = (seconds - self.backlog(now)) / self._window
        self._share, self._share_at = max(0, self._own_share(now) + added), now
        self._free_at = now + seconds

    def _own_share(self, now: float) -> float:
        return self._share * math.exp((self._share_at - now) / self._window)

    @property
    def _window(self) -> float:
        return _SHARE_STEPS * self.costs.step
