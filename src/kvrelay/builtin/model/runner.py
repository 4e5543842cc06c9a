"""The model as the engine sees it: one object, however many ranks are behind it."""

import logging
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from kvrelay.builtin.model.batch import Batch, Row, TokenRequest
from kvrelay.builtin.model.host import thread_share
from kvrelay.builtin.model.rank import ModelRank, device_of
from kvrelay.builtin.model.ranks import Followers
from kvrelay.builtin.model.sampling import sample, score
from kvrelay.core.config import Role, WorkerConfig
from kvrelay.core.errors import KVRelayError
from kvrelay.core.sampling import SampledToken, SamplingParams

log = logging.getLogger(__name__)

# Touches every part of the sampler, whose GPU kernels load on first use.
_WARM_UP = SamplingParams(
    temperature=1, top_p=0.5, min_tokens=1, presence_penalty=1, repetition_penalty=2, logprobs=1
)


class Runner:
    """Loads a model, sizes and owns its KV pool, and runs batches. Every call blocks.

    `host_ranks` model processes share this host's cores. With tensor parallelism, each rank above
    0 takes part in the transfers of the node that is given `rank_sockets`, which has these `sides`.
    If one dies, `on_rank_death` is called from another thread, and a `run` may never return.
    """

    def __init__(
        self,
        config: WorkerConfig,
        *,
        host_ranks: int = 1,
        sides: tuple[Role, ...] = (),
        on_rank_death: Callable[[KVRelayError], None] | None = None,
    ) -> None:
        self.device = device_of(config, 0)
        share = thread_share(max(host_ranks, config.tensor_parallel_size))
        threads = config.num_threads or min(share, torch.get_num_threads())
        self._followers = Followers(config, threads, sides)
        try:
            self._rank = rank = ModelRank(self._followers.peers)
            self.rank_sockets = self._followers.peers.join_node()
            self._followers.receive()
        except BaseException:
            self._followers.shutdown(grace=0)
            raise
        if on_rank_death:
            self._followers.watch(on_rank_death)
        self.pool, self.layout = rank.pool, rank.pool.layout
        self.max_seq_len, self.fingerprint = rank.max_seq_len, rank.model.fingerprint
        self.vocab_size, self.eos_token_ids = rank.model.vocab_size, rank.model.eos_token_ids
        self.sampling_defaults = rank.model.sampling_defaults
        self.weight_bytes = rank.model.weight_bytes()
        with rank.working():
            logits = torch.zeros((1, self.vocab_size), device=self.device)
            sample(logits, [TokenRequest(_WARM_UP, [0], 1)], self.eos_token_ids)

    def run(self, batch: Batch) -> list[SampledToken]:
        """Each row's scores and then its token, if it asks. By then all ranks have the KV."""
        if not self._followers:
            return self._step(batch)
        rows = [msgspec.structs.replace(row, sample=None, score=None) for row in batch.rows]
        self._followers.send(Batch(rows, batch.ops))
        try:
            tokens = self._step(batch)
        except Exception:
            # They would finish this step with the next one's collectives, and spoil its result.
            log.exception("a step failed on rank 0, so the other ranks are ended")
            self._followers.kill()
            raise
        self._followers.receive()
        return tokens

    def shutdown(self) -> None:
        """End the other ranks, and free the weights and the pool. Repeatable."""
        self._rank.shutdown()
        self._followers.shutdown()

    def _step(self, batch: Batch) -> list[SampledToken]:
        asking = {index: row for index, row in enumerate(batch.rows) if row.sample or row.score}
        with self._rank.working():
            logits = self._rank.step(batch, list(asking))
            return [] if logits is None else self._read(logits, list(asking.values()))

    def _read(self, logits: Tensor, rows: list[Row]) -> list[SampledToken]:
        samples = [row.sample for row in rows if row.sample]
        if not any(row.score for row in rows):
            return sample(logits, samples, self.eos_token_ids)
        parts = list(zip(rows, logits.split([row.num_logits for row in rows]), strict=True))
        last = [own[-1] for row, own in parts if row.sample]
        picks = iter(sample(torch.stack(last), samples, self.eos_token_ids) if last else ())
        tokens = []
        for row, own in parts:
            if row.score:
                tokens += score(own[: len(row.score.targets)], row.score)
            if row.sample:
                tokens.append(next(picks))
        return tokens
