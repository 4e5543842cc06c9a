"""kvrelay in one of SGLang's scheduler processes. All ranks take the same steps in their loops."""

from collections.abc import Callable
from itertools import count
from typing import Any

from sglang.srt.utils import broadcast_pyobj

from kvrelay.core.config import Role
from kvrelay.integrations.sglang import settings
from kvrelay.integrations.sglang.backend import HandoffSide, KVSender
from kvrelay.integrations.sglang.cache import PagedCache
from kvrelay.integrations.sglang.survey import Survey
from kvrelay.node.orders import Order
from kvrelay.node.ranks import follow_rank_0, join_ranks
from kvrelay.node.rooms import RoomNode
from kvrelay.node.weights import Weights
from kvrelay.transfer.protocol.ports import Event

_WAIT_SECONDS = 0.001  # an idle scheduler spins, which would keep the GIL from the node


class SchedulerRank:
    node: RoomNode | None = None  # rank 0's

    def __init__(self, scheduler: Any, queue: Any, weights: Weights, role: Role) -> None:
        self.scheduler, self.queue, self.cache = scheduler, queue, PagedCache(scheduler, queue)
        self.queued: dict[str, KVSender] = {}  # that have no pages yet
        self.awaited: dict[str, HandoffSide] = {}  # that only the node can end
        self.keys, self._was_busy = count(), False
        self._fence: Event | None = None
        abilities, group = settings.read_abilities(scheduler, role), scheduler.tp_group
        sockets = join_ranks(group.rank_in_group, group.all_gather_object, abilities.config, [role])
        if group.rank_in_group:
            self._following = follow_rank_0(abilities.config, self.cache.pool, sockets)
            return
        self.survey = Survey(
            self, abilities, settings.read_identity(scheduler, self.cache, weights)
        )
        port = settings.side_port(scheduler.server_args, role)
        self.node = RoomNode(self.survey.node, sockets, self.cache.tables, port)

    def submit(self, order: Order) -> None:
        if self.node:
            self.node.submit([order], self._fence)

    def about(self, req: Any) -> dict[str, Any]:
        digest = settings.request_digest(req, self.scheduler.tp_worker.model_runner)
        return {"num_tokens": len(req.origin_input_ids), "digest": digest}

    def fence(self) -> Event | None:
        """Behind the forward passes that have been launched."""
        return None if self.cache.pool.gpu is None else self.scheduler.forward_stream.record_event()

    def prepare_prefill(self, original: Callable[[Any], None], batch: Any) -> None:
        """A prefill is offered once it is sure of its pages, so no decoder reserves before it.

        The decoder then prepares while this server does, and not during the forward pass.
        """
        for side in _senders(batch):
            if self.queued.pop(side.key, None) and self.node:
                self.node.offer(side.key, side.params, **self.about(side.req))
        original(batch)

    def run_batch(self, original: Callable[..., Any], batch: Any, *more: Any, **named: Any) -> Any:
        self._was_busy = True
        if _senders(batch):  # it now sends a cached prefix, which the batch before may be writing
            self._fence = self.fence()
        if self.node:
            self.survey.count_tokens(batch)
        result, self._fence = original(batch, *more, **named), None
        return result

    def process_inputs(self, original: Callable[[list[Any]], None], inputs: list[Any]) -> None:
        """Once in each turn of the scheduler's loop, even while it is paused."""
        is_idle, self._was_busy, news = not (self._was_busy or inputs), False, []
        if self.node:
            with self.survey.around(inputs):
                original(inputs)
            self.node.submit([], None)  # for it to notice other weights
            news = self.node.progress(_WAIT_SECONDS if is_idle and self.awaited else 0)
        else:
            original(inputs)
            if self._following.done():  # rank 0 would wait for this one in vain
                self._following.result()
        if self.awaited and (group := self.scheduler.tp_group).world_size > 1:
            news = broadcast_pyobj(news, group.rank, group.cpu_group, group.ranks[0])
        for progress in news:
            if side := self.awaited.get(progress.key):
                side.progress = progress
                if progress.state != "claimed":
                    del self.awaited[progress.key]

    def take_events(self, original: Callable[[], list[Any]]) -> list[Any]:
        if (events := original()) and self.node:
            self.node.publish(self.survey.keys, events)
        return events


def _senders(batch: Any) -> list[KVSender]:
    return [side for req in batch.reqs if isinstance(side := req.disagg_kv_sender, KVSender)]
