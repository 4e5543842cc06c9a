"""vLLM's connector interface. vLLM builds one object in its scheduler and one in each worker."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.worker.worker_base import WorkerBase

from kvrelay.core.errors import ConfigError
from kvrelay.core.ticket import Ticket
from kvrelay.core.transfer_params import TransferParams
from kvrelay.integrations.vllm import outputs
from kvrelay.integrations.vllm.groups import read_groups
from kvrelay.integrations.vllm.scheduler.prompts import VllmRequest
from kvrelay.integrations.vllm.scheduler.side import SchedulerSide
from kvrelay.integrations.vllm.settings import check_version, read_settings
from kvrelay.integrations.vllm.step import StepNews
from kvrelay.integrations.vllm.watch import caller, skip_naps, watch_cache, watch_weights
from kvrelay.integrations.vllm.worker.kv_settings import kv_settings
from kvrelay.integrations.vllm.worker.layers import describe_layers
from kvrelay.integrations.vllm.worker.layout import Cache
from kvrelay.integrations.vllm.worker.lone import LoneRank, lone_ranks
from kvrelay.integrations.vllm.worker.ranks import FollowingRank, LeadingRank
from kvrelay.node.engine import Identity
from kvrelay.node.orders import Blocks
from kvrelay.node.ranks import join_ranks


@dataclass
class _Metadata(KVConnectorMetadata):  # type: ignore[misc]
    step: StepNews


@dataclass
class _Returned(KVConnectorWorkerMetadata):  # type: ignore[misc]
    step: int  # all ranks answer the same one
    # Of the loads that have ended in it. Only rank 0 has them, and it is never the first to report.
    payloads: dict[str, bytes]

    def aggregate(self, other: "_Returned") -> "_Returned":
        return _Returned(self.step, self.payloads | other.payloads)


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    blank_ticket: Ticket


class KVRelayConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    _rank: LeadingRank | FollowingRank  # only in a worker, once its cache is registered

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if is_scheduler := role == KVConnectorRole.SCHEDULER:
            check_version(vllm.__version__)
        self._owner = owner = caller(SchedulerInterface if is_scheduler else WorkerBase)
        self._groups = read_groups(kv_cache_config)
        outer = owner.vllm_config.kv_transfer_config
        self._core = caller(EngineCore) if is_scheduler else None
        can_give = isinstance(self._core, EngineCoreProc)
        self._settings = read_settings(vllm_config, self._groups, outer, can_give)
        self._scheduler = SchedulerSide(
            self._settings, lambda: owner.pause_state != PauseState.UNPAUSED
        )
        self._blank_ticket: Ticket | None = None
        self._returned = _Returned(0, {})
        self._drafts_out_of_sight = False
        self._fresh_seed: int | None = None  # for the V1 runner, at its first step

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """vLLM 0.36 asks. It would otherwise allocate memory that `cuda_ipc` cannot share."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC | KVCacheAccess.REGISTERS

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)
        watch_cache(kv_cache_manager, self._scheduler.note_cache_events)
        if self._settings.has_lone_rank:
            lone_ranks[self._settings.side_port].join(self._owner, self._scheduler)
        outputs.give_between_steps(self._core, self._owner, self._scheduler.to_give)
        if not self._settings.steps_with_others:
            skip_naps(self._core, lambda: self._scheduler.is_in_a_hurry)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        """Only a sender's rank 0 has one. A MultiConnector passes on each rank's first."""
        ours = [each for each in metadata.values() if isinstance(each, _Handshake)]
        if ours:
            self._scheduler.offers.blank_ticket = ours[0].blank_ticket
        elif "ctx" in self._settings.roles:
            raise ConfigError("put kvrelay's connector first among the MultiConnector's")

    def get_loaded_kv_cache_group_ids(self, request: VllmRequest) -> tuple[int, ...]:
        """vLLM must not zero their new blocks, as that could come after the load."""
        return tuple(range(len(self._groups)))

    def on_new_request(self, request: VllmRequest) -> None:
        outputs.forget_foreign_output(request)
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: VllmRequest, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: VllmRequest, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: VllmRequest, block_ids: Blocks
    ) -> tuple[bool, TransferParams | None]:
        return self._scheduler.finished(request, block_ids)

    def request_finished(
        self, request: VllmRequest, block_ids: list[int]
    ) -> tuple[bool, TransferParams | None]:
        """For a MultiConnector that also holds a connector which knows only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        preempted = scheduler_output.preempted_req_ids or ()
        return _Metadata(self._scheduler.step(scheduler_output.num_scheduled_tokens, preempted))

    def update_connector_output(self, connector_output: Any) -> None:
        if returned := connector_output.kv_connector_worker_meta:
            self._scheduler.note_returned(returned.step)
        for ended in connector_output.finished_sending, connector_output.finished_recving:
            self._scheduler.settled(ended or (), returned.payloads if returned else {})

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_step

    def reset_cache(self) -> None:
        self._scheduler.note_reset()

    # In the workers.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        settings, model = self._settings, self._owner.get_model()
        if settings.has_older_runner:
            outputs.tell_older_runner()
            self._fresh_seed = _gather(secrets.randbits(63))[0]  # all ranks must draw alike
        stage, pipeline = get_tp_group(), get_pp_group()
        rank = pipeline.rank_in_group * stage.world_size + stage.rank_in_group
        layers = _gather(list(describe_layers(self._vllm_config, self._groups, kv_caches)))
        blocks = self._kv_cache_config.num_blocks
        cache = Cache(kv_caches, layers, rank=rank, stages=pipeline.world_size, num_blocks=blocks)
        sockets = join_ranks(rank, _gather, settings.config, settings.sides)
        if rank:
            self._rank = FollowingRank(settings.config, cache, sockets)
            self._drafts_out_of_sight = cache.has_drafter and not pipeline.is_first_rank
            return
        name = f"{type(model).__name__} as {cache.format}"
        identity = Identity(name, kv_settings(self._vllm_config, model), watch_weights(self._owner))
        kind = LoneRank if settings.has_lone_rank else LeadingRank
        self._rank = kind(settings, cache, identity, sockets)
        self._blank_ticket = self._rank.blank_ticket

    def get_handshake_metadata(self) -> _Handshake | None:
        return _Handshake(self._blank_ticket) if self._blank_ticket else None

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        """Orders go out here, before the forward pass; `start_load_kv` would come after it."""
        super().bind_connector_metadata(connector_metadata)
        if self._fresh_seed is not None:
            # vLLM has seeded every server alike, so two would draw one answer with the same noise.
            torch.manual_seed(self._fresh_seed)
            self._fresh_seed = None
        self._returned = _Returned(connector_metadata.step.number, {})
        self._rank.begin_step(connector_metadata.step)

    def wait_for_save(self) -> None:
        """No event of rank 0 follows a later stage's drafter, so there the step waits for it."""
        if self._drafts_out_of_sight and torch.accelerator.is_available():
            torch.accelerator.current_stream().synchronize()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._rank.end_step()
        self._returned.payloads |= results.payloads
        return KVConnectorTransferResults(results.sent, results.loaded, results.failed)

    def build_connector_worker_meta(self) -> _Returned:
        return self._returned

    def shutdown(self) -> None:
        if hasattr(self, "_rank"):
            self._rank.shutdown()

    def _nothing(self, *_: Any, **__: Any) -> None:
        """Blocks move outside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = _nothing


def _gather(value: Any) -> list[Any]:
    """Every rank's value, stage by stage. Other data-parallel ranks take no part."""
    values = [value]
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, values, group=group.cpu_group)
            values = [each for part in gathered for each in part]
    return values
