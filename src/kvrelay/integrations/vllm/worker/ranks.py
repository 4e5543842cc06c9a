"""The connector in vLLM's workers: it gives each step's orders to the node."""

from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from time import monotonic

from kvrelay.core.config import WorkerConfig
from kvrelay.core.events import Snapshot
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.step import StepNews
from kvrelay.integrations.vllm.worker.layout import Cache
from kvrelay.node.cache_keys import CacheKeys
from kvrelay.node.engine import Activity, EngineCounts, Identity
from kvrelay.node.node import Node
from kvrelay.node.orders import Fetch, Finish, Results
from kvrelay.node.ranks import RankSockets, follow_rank_0
from kvrelay.node.thread import NodeThread
from kvrelay.transfer.data.device import event_for
from kvrelay.transfer.protocol.ports import Event

# vLLM polls for a load with empty steps, and sleeps after each, so it would notice the end late.
# So an empty step waits for it, but no longer than a new request can afford to wait.
LOAD_WAIT_SECONDS = 0.005
_SHUTDOWN_SECONDS = 5


class FollowingRank:
    """A rank above 0, which moves its share as rank 0 says."""

    def __init__(self, config: WorkerConfig, cache: Cache, sockets: RankSockets) -> None:
        self._cache, self._results = cache, Results()
        self._following = follow_rank_0(config, cache.pool, sockets)

    def begin_step(self, step: StepNews) -> None:
        """vLLM waits for every rank's word on a transfer, so this one leaves the last to rank 0."""
        if self._following.done():
            self._following.result()  # raise what ended it, since rank 0 would wait for it in vain
        for order in step.orders:
            if isinstance(order, Finish):
                self._results.sent.add(order.key)
            elif isinstance(order, Fetch):
                self._cache.zero_tail(order.blocks, order.num_tokens)
                self._results.loaded.add(order.key)

    def end_step(self) -> Results:
        results, self._results = self._results, Results()
        return results

    def shutdown(self) -> None:
        wait([self._following], _SHUTDOWN_SECONDS)  # it ends when rank 0 does


class LeadingRank:
    """Rank 0, which has the node.

    vLLM lends blocks, and on a consumer gives them out, only after the step that wrote them has
    returned. But a step returns before its drafter's kernels end, so transfers wait for an event
    behind that step. The other ranks of its stage cannot lag, as each layer ends in an all-reduce.
    """

    def __init__(
        self, settings: Settings, cache: Cache, identity: Identity, sockets: RankSockets
    ) -> None:
        assert identity.weights
        self._settings, self._cache, self._weights = settings, cache, identity.weights
        total = cache.num_blocks - 1  # less the null block
        unused = {"total": total, "free": total, "cached": 0, "active": 0, "held": 0}
        self._counts = EngineCounts(unused, {"prefilled": 0, "generated": 0})
        self._activity = Activity()
        self._step_began: float | None = None  # of the one that is running
        self._fences: dict[int, Event | None] = {}  # behind each step, from the latest to return
        self._loading: set[str] = set()
        self._is_idle = self._has_just_loaded = False
        self._load_wait = 0 if settings.steps_with_others else LOAD_WAIT_SECONDS
        self._keys = CacheKeys(
            settings.indexed_block_size, settings.reuses_blocks, settings.indexed_group
        )
        self._node = Node(settings, identity, cache.pool, self)
        self._thread = NodeThread(self._node, sockets, cache.tables, settings.side_port)
        self.blank_ticket = self._thread.blank_ticket

    def begin_step(self, step: StepNews) -> None:
        self._follow_weights(step)
        self._thread.submit(step.orders, self._fence(step))
        for fetch in (order for order in step.orders if isinstance(order, Fetch)):
            self._cache.zero_tail(fetch.blocks, fetch.num_tokens)
            self._loading.add(fetch.key)
        was_paused, is_paused = self._activity.is_paused, step.activity.is_paused
        self._node.pauses += is_paused and not was_paused
        self._activity, self._counts = step.activity, step.counts
        self._step_began, self._is_idle = monotonic(), step.is_empty
        for timed in step.timed:
            self._node.steps.add(timed, self._step_began)
        has_other_adapters = self._weights.adapters != self._keys.adapters
        if step.cache_events or is_paused != was_paused or has_other_adapters:
            self._thread.call_soon(partial(self._publish, step, self._weights.adapters))

    def end_step(self) -> Results:
        self._step_began = None
        return self._step_results()

    def shutdown(self) -> None:
        self._thread.shutdown()

    def _step_results(self) -> Results:
        # vLLM reads a step's results only after the next has run, so that one must not wait.
        return self._poll(may_wait=not self._has_just_loaded)

    def _poll(self, may_wait: bool) -> Results:
        waits = may_wait and self._is_idle and self._loading
        results = self._thread.poll(self._load_wait if waits else 0)
        self._loading -= results.loaded
        self._has_just_loaded = bool(results.loaded)
        return results

    def _follow_weights(self, step: StepNews) -> None:
        is_empty = step.counts.cache_is_empty
        was_empty = step.cache_was_reset or (is_empty and not self._settings.has_other_cache)
        self._weights.begin_step(
            is_paused=step.activity.is_paused, was_empty=was_empty, is_empty=is_empty
        )

    def _fence(self, step: StepNews) -> Event | None:
        """The step before this one has launched its last kernel, and this one none that matters."""
        self._fences[step.number - 1] = event_for(self._cache.pool)
        self._fences = {n: event for n, event in self._fences.items() if n >= step.returned}
        return self._fences[step.returned]

    # On the node's thread.

    def activity(self) -> Activity:
        began = self._step_began
        return replace(self._activity, stalled_for=monotonic() - began if began else 0)

    def counts(self) -> EngineCounts:
        return self._counts

    def cached(self) -> Snapshot:
        return self._keys.snapshot()

    def _publish(self, step: StepNews, adapters: dict[str, str]) -> None:
        self._node.events.publish(*self._keys.follow(step.cache_events, adapters))
