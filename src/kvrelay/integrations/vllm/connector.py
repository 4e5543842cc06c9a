"""vLLM's connector interface. vLLM builds one object in its scheduler and one in each worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.distributed.parallel_state import get_tp_group

from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.orders import Step
from kvrelay.integrations.vllm.ranks import join_ranks
from kvrelay.integrations.vllm.scheduler import Request, SchedulerSide
from kvrelay.integrations.vllm.settings import read_settings

if TYPE_CHECKING:  # these load the transports, which only a worker needs
    from kvrelay.integrations.vllm.layout import Cache
    from kvrelay.integrations.vllm.worker import Follower, Leader


@dataclass
class _Metadata(KVConnectorMetadata):  # type: ignore[misc]
    step: Step


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    blank_ticket: Ticket


class KVRelayConnector(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = read_settings(vllm_config, kv_cache_config)
        self._scheduler = SchedulerSide(self._settings.role)
        self._leader: Leader | None = None
        self._follower: Follower | None = None

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.block_pool = gpu_block_pool

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        if metadata:
            self._scheduler.blank_ticket = metadata[0].blank_ticket

    def get_finished_count(self) -> int:
        return 1  # rank 0 speaks for all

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

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finished(request, block_ids)
        return params is not None, params

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        return _Metadata(self._scheduler.step(scheduler_output.num_scheduled_tokens))

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.settled(connector_output.finished_sending or ())
        self._scheduler.settled(connector_output.finished_recving or ())

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_step

    # In the workers.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from kvrelay.integrations.vllm.worker import Follower, Leader

        group, model = get_tp_group(), self._vllm_config.model_config
        cache = self._describe(kv_caches, group.world_size)
        sockets = join_ranks(group.rank_in_group, group.world_size, group.broadcast_object)
        if group.rank_in_group:
            self._follower = Follower(self._settings.config, cache, sockets[0])
        else:
            name = " ".join(filter(None, [model.model, model.revision, model.quantization]))
            blocks = self._kv_cache_config.num_blocks - 1  # one is vLLM's null block
            self._leader = Leader(self._settings, cache, name, blocks, sockets)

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
        results = self._leader.end_step() if self._leader else {}
        if self._settings.role == "ctx":
            return KVConnectorTransferResults(finished_sending=set(results))
        failed = {key for key, ok in results.items() if not ok}
        return KVConnectorTransferResults(finished_recving=set(results), failed_recving=failed)

    def shutdown(self) -> None:
        if rank := self._leader or self._follower:
            rank.shutdown()

    def _nothing(self, *_: Any, **__: Any) -> None:
        """Blocks move outside the forward pass."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

    def _describe(self, kv_caches: dict[str, torch.Tensor], ranks: int) -> "Cache":
        from kvrelay.integrations.vllm.layout import Cache

        config, (group,) = self._vllm_config, self._kv_cache_config.kv_cache_groups
        spec, model = group.kv_cache_spec, config.model_config
        layer = config.compilation_config.static_forward_context[group.layer_names[0]]
        heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        dtype = config.cache_config.cache_dtype
        # On a CPU the instruction set decides how a block is packed.
        encoding = [getattr(layer, "isa", None), dtype if dtype != "auto" else None]
        return Cache(
            [kv_caches[name] for name in group.layer_names],
            tokens_per_block=spec.block_size,
            heads=min(heads, spec.num_kv_heads * ranks),
            backend=layer.attn_backend.get_name(),
            encoding=" ".join(filter(None, encoding)),
        )
