"""The objects that SGLang's scheduler asks of a back end. Every rank has them.

SGLang frees a request's pages when its side says Failed or Success. So once a transfer can touch
the pages, only rank 0's node ends a side.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll, KVTransferMetric

from kvrelay.core.errors import ConfigError, TransferError
from kvrelay.core.rooms import RoomParams
from kvrelay.http.sockets import address
from kvrelay.node.orders import Advance, Fetch, Finish
from kvrelay.node.rooms import RoomNews

if TYPE_CHECKING:
    from kvrelay.integrations.sglang.rank import SchedulerRank

_STATES = {"claimed": KVPoll.WaitingForInput, "done": KVPoll.Success, "failed": KVPoll.Failed}


class KVManager:
    """It tells SGLang that none of the stock back ends' extras apply."""

    is_hooked = False
    deferred_bootstrap = None
    enable_deferred_decode_kv_release = supports_deferred_decode_kv_release = False
    prefill_info_table = SimpleNamespace(get=lambda address: SimpleNamespace(dp_size=1))

    def __init__(self, kv_args: Any, *_: Any, **__: Any) -> None:
        if not self.is_hooked:
            raise ConfigError("SGLang did not apply kvrelay's hook on its scheduler: see its log")
        self.kv_args = kv_args

    def submit_prefill_recompute(self, receiver: "KVReceiver", body: object) -> None:
        """A pause has dropped a running request's KV. It fails, as its ticket has been used."""


class HandoffSide:
    """One request's."""

    row: int | None = None  # of the first token's tables
    require_staging = is_aborted = False

    def __init__(self, mgr: KVManager, bootstrap_room: int, **_: Any) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room

    def begin(self, rank: "SchedulerRank", req: Any) -> None:
        self.rank, self.node, self.req, self.key = rank, rank.node, req, str(next(rank.keys))
        self.params = RoomParams.read(req.bootstrap_host, self.bootstrap_room, req.rid)
        self.progress: RoomNews | None = None

    def poll(self) -> int:
        state = _STATES[self.progress.state] if self.progress else KVPoll.Bootstrapping
        return int(KVPoll.Failed if self.is_aborted and state == KVPoll.Success else state)

    @property
    def conclude_state(self) -> int | None:
        return state if (state := self.poll()) in (KVPoll.Failed, KVPoll.Success) else None

    def failure_exception(self) -> None:
        raise TransferError((self.progress or RoomNews(self.key, "failed")).error)

    def failed_by_requested_abort(self) -> bool:
        return self.is_aborted


class KVSender(HandoffSide):
    def begin(self, rank: "SchedulerRank", req: Any) -> None:
        super().begin(rank, req)
        self._pages: list[int] = []
        self.progress = RoomNews(self.key, "claimed")  # prefill reserves first, and does not wait
        rank.queued[self.key] = self

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._num_pages, self.row = num_kv_indices, aux_index

    def send(self, kv_indices: Any, state_indices: Any = None, **_: Any) -> None:
        if self.is_aborted:
            return
        rank, cache = self.rank, self.rank.cache
        self._pages += kv_indices.tolist()
        blocks = cache.blocks(self._pages, state_indices)
        if len(self._pages) < self._num_pages:
            ready = cache.movable(len(self._pages), len(self.req.origin_input_ids))
            rank.submit(Advance(self.key, blocks, ready))
        else:
            rank.awaited[self.key] = self
            rank.submit(Finish(self.key, blocks, cache.read_row(self.row)))

    def abort(self) -> None:
        """SGLang may free the pages of an unfinished prefill at once. No read of those counts."""
        self.is_aborted = True
        self.rank.queued.pop(self.key, None)
        if self.node:
            self.node.withdraw(self.params)
        if self.key not in self.rank.awaited:
            self.progress = RoomNews(self.key, "failed")

    def clear(self) -> None: ...

    def pop_decode_prefix_len(self) -> int:
        return 0  # all is offered, and the decoder reads what it lacks

    def should_send_kv_chunk(self, num_pages: int, last_chunk: bool) -> bool:
        return num_pages > 0

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric()


class KVReceiver(HandoffSide):
    def init(self, prefill_dp_rank: int) -> None:
        self.rank.awaited[self.key], req = self, self.req
        if self.node:
            sender = address(req.bootstrap_host.strip("[]"), req.bootstrap_port)
            self.node.expect(self.key, self.params, sender)
        if not self.bootstrap_room:  # SGLang would take its first token never to have come
            self.abort()

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Any, decode_prefix_len: int | None
    ) -> None:
        """A request that has ended may have one more step running, in pages that are now these."""
        self.row, rank = aux_index, self.rank
        if self.node:
            blocks = rank.cache.blocks(kv_indices.tolist(), state_indices)
            fetch = Fetch(self.key, blocks, decode_prefix_len or 0, **rank.about(self.req))
            self.node.submit([fetch], rank.fence())

    def poll(self) -> int:
        if self.progress and self.progress.payload and self.row is not None:
            self.rank.cache.write_row(self.row, self.progress.payload)
        return super().poll()

    def abort(self) -> None:
        self.is_aborted = True
        if self.node and self.key in self.rank.awaited:
            self.node.abandon(self.key, has_fetched=self.row is not None)

    clear = abort  # which is all that it hears of a request that the scheduler refuses


CLASSES = {
    "kvargs": KVArgs,
    "manager": KVManager,
    "sender": KVSender,
    "receiver": KVReceiver,
    "bootstrap_server": SimpleNamespace,  # the node has that port
}
