"""Reads the scheduler's load, pool and pauses for the node, on rank 0."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

from kvrelay.core.events import Load
from kvrelay.core.layout import blocks_for
from kvrelay.node.cache_keys import CacheKeys
from kvrelay.node.engine import Abilities, Activity, EngineCounts, Identity
from kvrelay.node.node import Node
from kvrelay.node.rooms import ReportedState

if TYPE_CHECKING:
    from kvrelay.integrations.sglang.rank import SchedulerRank

_SECONDS_FOR_EACH_REQUEST = 0.0001  # between surveys, which so take little of a busy loop


class Survey(ReportedState):
    def __init__(self, rank: "SchedulerRank", abilities: Abilities, identity: Identity) -> None:
        has_events = rank.scheduler.kv_events_publisher.enable_kv_cache_events
        super().__init__(CacheKeys(rank.cache.page_size, reuses=has_events))
        self._rank, self._tokens = rank, {"prefilled": 0, "generated": 0}
        self.node = Node(abilities, identity, rank.cache.pool, self)
        self._take()

    def count_tokens(self, batch: Any) -> None:
        if batch.forward_mode.is_decode():
            self._tokens["generated"] += len(batch.reqs)
        elif batch.forward_mode.is_extend():
            self._tokens["prefilled"] += batch.extend_num_tokens

    @contextmanager
    def around(self, inputs: list[Any]) -> Iterator[None]:
        """The scheduler's handling of what it has been sent, which may change the weights."""
        for each in inputs:
            # To its scheduler, SGLang's usual pause is only an abort of everything.
            self.node.pauses += "Pause" in type(each).__name__ or getattr(each, "abort_all", False)
        if any("Update" in type(each).__name__ for each in inputs):
            self._take(is_updating=True)
        yield
        due_at = self.reported_at + _SECONDS_FOR_EACH_REQUEST * self._activity.open_requests
        if inputs or monotonic() > due_at:
            self._take()

    def _take(self, is_updating: bool = False) -> None:
        rank, scheduler, size = self._rank, self._rank.scheduler, self._rank.cache.page_size
        if rank.queued:  # SGLang drops some without a word to their senders
            kept = {*rank.queue.queue, *scheduler.waiting_queue}
            for side in [side for side in rank.queued.values() if side.req not in kept]:
                side.abort()
        pool, sides = scheduler.pool_stats_observer.get_pool_stats(), rank.awaited.values()
        free, cached = pool.full_available_size // size, pool.full_evictable_size // size
        used, moving = pool.full_num_used // size, {s.req for s in sides if s.row is not None}
        held = min(used, sum(blocks_for(len(req.origin_input_ids), size) for req in moving))
        blocks = {"free": free, "cached": cached, "active": used - held, "held": held}
        counts = EngineCounts(blocks | {"total": free + cached + used}, self._tokens)

        batches = filter(None, (scheduler.running_batch, scheduler.last_batch))
        running = {req for batch in batches for req in batch.reqs if not req.finished()}
        waiting = {side.req for side in (*rank.queued.values(), *sides)} - moving
        everyone = {*running, *waiting, *moving, *scheduler.waiting_queue}
        load = everyone - moving if self.node.outbound else everyone
        pause = getattr(scheduler, "pause_state", None)
        is_paused = pause.paused if pause else scheduler._engine_paused
        activity = Activity(
            load=Load(len(load), sum(req.seqlen for req in load)),
            waiting=len(waiting),
            pool_tokens=scheduler.max_total_num_tokens,
            free_tokens=(free + cached) * size,
            open_requests=len(everyone),
            is_paused=is_paused,
        )
        self.report(activity, counts)
        if weights := self.node.identity.weights:
            is_empty, is_still = counts.cache_is_empty, is_paused or is_updating
            weights.begin_step(is_paused=is_still, was_empty=is_empty, is_empty=is_empty)
