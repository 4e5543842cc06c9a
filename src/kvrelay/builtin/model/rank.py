"""What every rank of a worker does alike: load its share, agree on a pool, and run steps."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvrelay.builtin.cache.pool import KVPool, memory_budget
from kvrelay.builtin.cache.quota import Quota
from kvrelay.builtin.model.batch import Batch
from kvrelay.builtin.model.graphs import DecodeGraphs, can_capture
from kvrelay.builtin.model.model import Model
from kvrelay.builtin.model.probe import find_layout, longest_sequence, without_context
from kvrelay.builtin.model.ranks import Peers
from kvrelay.builtin.model.step import PagedModel
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import heads_of
from kvrelay.kernels import page_table


class ModelRank:
    def __init__(self, peers: Peers) -> None:
        config, index = peers.briefing.config, peers.rank
        torch.set_num_threads(peers.briefing.threads)
        self.device = device_of(config, index)
        page_table.reads_host_memory(self.device)  # a bad override fails now, not in a request
        # Transfers wait for the default stream, and must not wait for a step.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._graphs: DecodeGraphs | None = None
        with self.working(), contextlib.ExitStack() as on_failure:
            self.model = model = Model(config, self.device, index)
            self.max_seq_len = longest_sequence(model, config.max_seq_len)
            peers.join_group(self.device)
            layout, places = find_layout(model, config.kv_cache_config)
            ranks = config.tensor_parallel_size
            heads = [len(heads_of(index, ranks, group.heads)) for group in layout.groups]
            quota = Quota(config, layout, heads, self.max_seq_len)
            room = self._room_for_a_step(config)
            budget = memory_budget(config.kv_cache_config, self.device)
            tokens = peers.least(quota.tokens_within(budget))
            self.pool = KVPool(layout, quota.size(tokens), heads, self.device)
            del room
            on_failure.callback(self.pool.shutdown)
            peers.least(0)  # a rank without a pool would leave the others waiting in the warm-up
            self._paged = PagedModel(
                model, self.pool, places, config.max_batch_size, self.max_seq_len
            )
            if self._stream:
                self._warm_up(config)
            on_failure.pop_all()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Queue work on this rank's stream, and wait for it at the end."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()

    @torch.inference_mode()
    def step(self, batch: Batch, sampled: Sequence[int] = ()) -> Tensor | None:
        """Run a batch, inside `working`. Returns the logits of the rows at `sampled`, if any."""
        self.pool.apply(batch.ops)
        rows = batch.rows
        if not rows:
            return None
        which = slice(None) if len(sampled) == len(rows) else list(sampled)
        if self._graphs and all(len(row.tokens) == 1 for row in rows):
            logits = self._graphs.forward(rows)[which]
        else:
            step = self._paged.prepare(rows)
            keep = step.last[which]
            if any(rows[index].score for index in sampled):
                spans = [torch.arange(1 - rows[index].num_logits, 1) for index in sampled]
                keep = torch.cat([end + span for end, span in zip(keep.cpu(), spans, strict=True)])
            logits = self._paged.forward(step, keep.to(self.device))
        return logits if sampled else None

    def shutdown(self) -> None:
        self._graphs = None
        self.model.unload()
        self.pool.shutdown()

    @torch.inference_mode()
    def _room_for_a_step(self, config: WorkerConfig) -> Tensor | None:
        """On a GPU, take as much memory as the largest step needs, to keep the pool from it."""
        if self._stream is None:
            return None
        tokens = torch.zeros(config.max_num_tokens, dtype=torch.int64, device=self.device)
        torch.cuda.reset_peak_memory_stats()
        try:
            self.model.forward(tokens, tokens, tokens[: config.max_batch_size], without_context)
            peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            return torch.empty(peak, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"a step does not fit on {self.device}: lower max_num_tokens"
            ) from error

    @torch.inference_mode()
    def _warm_up(self, config: WorkerConfig) -> None:
        """Compile the kernels and capture the graphs, with rows that have no pages."""
        for length in (min(2, self.max_seq_len), 1):
            step = self._paged.prepare([], [length])
            self._paged.forward(step, step.last)
        if config.enable_cuda_graphs and can_capture(self._paged):
            self._graphs = DecodeGraphs(self._paged, config.max_batch_size)


def device_of(config: WorkerConfig, rank: int) -> torch.device:
    """Ranks take neighbouring GPUs, from the configured one up."""
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first, found = int(config.device.partition(":")[2] or 0), torch.cuda.device_count()
    if first + config.tensor_parallel_size > found:
        raise ConfigError(
            f"device {config.device} with tensor_parallel_size {config.tensor_parallel_size} "
            f"needs {first + config.tensor_parallel_size} GPUs, and torch sees {found}"
        )
    return torch.device("cuda", first + rank)
