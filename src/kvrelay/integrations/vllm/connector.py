"""vLLM's connector interface. vLLM builds one object in its scheduler and one in each worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.groups import read_groups
from kvrelay.integrations.vllm.orders import Blocks, Results, Step
from kvrelay.integrations.vllm.prompts import Request
from kvrelay.integrations.vllm.scheduler import SchedulerSide
from kvrelay.integrations.vllm.settings import check_version, read_settings

if TYPE_CHECKING:  # it loads the transports, which only a worker needs
    from kvrelay.integrations.vllm.worker import Follower, Leader


@dataclass
class _Metadata(KVConnectorMetadata):  # type: ignore[misc]
    step: Step


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    blank_ticket: Ticket


class KVRelayConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            check_version(vllm.__version__)
        self._groups = read_groups(kv_cache_config)
        self._settings = read_settings(vllm_config, self._groups)
        self._scheduler = SchedulerSide(self._settings)
        self._leader: Leader | None = None
        self._follower: Follower | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """vLLM 0.36 asks. It would otherwise allocate memory that `cuda_ipc` cannot share."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC | KVCacheAccess.REGISTERS

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.kv_cache_manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, _Handshake]) -> None:
        for handshake in metadata.values():  # only a sender's rank 0 has one
            self._scheduler.blank_ticket = handshake.blank_ticket

    def get_finished_count(self) -> int:
        return 1  # rank 0 speaks for all

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM must not zero their new blocks, as that could come after the load."""
        return tuple(range(len(self._groups)))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finished(request, block_ids)
        return params is not None, params

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """For a MultiConnector that also holds a connector which knows only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        preempted = scheduler_output.preempted_req_ids or ()
        return _Metadata(self._scheduler.step(scheduler_output.num_scheduled_tokens, preempted))

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.settled(connector_output.finished_sending or ())
        self._scheduler.settled(connector_output.finished_recving or ())

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_step

    # In the workers.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from kvrelay.integrations.vllm.layers import describe_layers
        from kvrelay.integrations.vllm.layout import Cache
        from kvrelay.integrations.vllm.ranks import join_ranks
        from kvrelay.integrations.vllm.worker import Follower, Leader

        settings, model = self._settings, self._vllm_config.model_config
        stage, pipeline = get_tp_group(), get_pp_group()
        rank = pipeline.rank_in_group * stage.world_size + stage.rank_in_group
        layers = _gather(list(describe_layers(self._vllm_config, self._groups, kv_caches)))
        blocks = self._kv_cache_config.num_blocks
        cache = Cache(kv_caches, layers, rank=rank, stages=pipeline.world_size, num_blocks=blocks)
        sockets = {r: join_ranks(rank, _gather, settings.config, r) for r in settings.roles}
        if rank:
            self._follower = Follower(settings.config, cache, sockets)
        else:
            name = " ".join(filter(None, [model.model, model.revision, model.quantization]))
            self._leader = Leader(settings, cache, name, blocks - 1, sockets)  # less the null block

    def get_handshake_metadata(self) -> _Handshake | None:
        ticket = self._leader and self._leader.blank_ticket
        return _Handshake(ticket) if ticket else None

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        """Orders go out here, before the forward pass; `start_load_kv` would come after it."""
        super().bind_connector_metadata(connector_metadata)
        if self._leader:
            self._leader.begin_step(connector_metadata.step)
        elif self._follower:
            self._follower.check()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._leader.end_step() if self._leader else Results()
        return KVConnectorTransferResults(results.sent, results.loaded, results.failed)

    def shutdown(self) -> None:
        if rank := self._leader or self._follower:
            rank.shutdown()

    def _nothing(self, *_: Any, **__: Any) -> None:
        """Blocks move outside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


def _gather(value: Any) -> list[Any]:
    """Every rank's value, stage by stage. Other data-parallel ranks take no part."""
    values = [value]
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, values, group=group.cpu_group)
            values = [each for part in gathered for each in part]
    return values
