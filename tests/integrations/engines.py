"""Both sides of the connector, real, under a stand-in for vLLM's engine loop."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from kvrelay.core.config import load_config
from kvrelay.core.layout import heads_of
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.ranks import join_ranks
from kvrelay.integrations.vllm.scheduler import SchedulerSide
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.worker import Follower, Leader

LAYERS, BLOCKS = 3, 24


def allocate(layout, shape, dtype, device):
    """As vLLM does: one allocation in the order that `layout` spells, and a view for each layer."""
    sizes = dict(zip("LBHNC", shape, strict=True))
    memory = torch.randint(1, 200, [sizes[axis] for axis in layout], device=device).to(dtype)
    return list(memory.permute([layout.index(axis) for axis in "LBHNC"]))


def request(key, tokens, params, **fields):
    usual = {
        "num_computed_tokens": 0,
        "num_output_tokens": 0,
        "abort_immediately": False,
        "status": SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        **dict.fromkeys(["cache_salt", "lora_request", "mm_features", "prompt_embeds"]),
    }
    return SimpleNamespace(
        request_id=key,
        prompt_token_ids=list(range(tokens)),
        num_prompt_tokens=tokens,
        num_tokens=tokens,
        kv_transfer_params=params,
        **usual | fields,
    )


class Engine:
    def __init__(
        self,
        role,
        *,
        layout="LBHNC",
        block=16,
        kernel_block=None,
        heads=4,
        content=32,
        ranks=1,
        dtype=torch.bfloat16,
        device="cpu",
        backend="FLASH_ATTN",
        **transceiver,
    ):
        self.block, self.heads, size = block, heads, kernel_block or block
        shape = LAYERS, BLOCKS * block // size, len(heads_of(0, ranks, heads)), size, content
        self.tensors = [allocate(layout, shape, dtype, device) for _ in range(ranks)]
        caches = [
            Cache(layers, tokens_per_block=block, heads=heads, backend=backend)
            for layers in self.tensors
        ]
        given = {"cache_transceiver_config": {"staging_mib": 16, **transceiver}}
        config = load_config(None, given).section(role)
        to_followers, *to_leader = _join(ranks)
        self.followers = [
            Follower(config, cache, sock)
            for cache, (sock,) in zip(caches[1:], to_leader, strict=True)
        ]
        self.leader = Leader(Settings(role, config, 0), caches[0], "model", BLOCKS, to_followers)
        self.scheduler = SchedulerSide(role)
        self.scheduler.blank_ticket = self.leader.blank_ticket
        self.scheduler.block_pool = SimpleNamespace(
            num_gpu_blocks=BLOCKS, get_num_free_blocks=lambda: 0, cached_block_hash_to_block={}
        )
        self.results = []

    def shutdown(self):
        for rank in self.leader, *self.followers:
            rank.shutdown()

    def step(self):
        self.leader.begin_step(self.scheduler.step({}))
        results = self.leader.end_step()
        self.scheduler.settled(results)
        self.results += results.items()

    def run(self):
        """Step for as long as the connector asks, as an idle vLLM does. Returns what it said."""
        deadline = time.monotonic() + 30
        while self.scheduler.needs_step:
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        results, self.results = self.results, []
        return results

    def admit(self, request, blocks, cached=0):
        self.scheduler.arrive(request)
        to_load = self.scheduler.tokens_to_load(request, cached)
        self.scheduler.allocated(request, SimpleNamespace(get_block_ids=lambda: [blocks]), to_load)
        self.step()

    def prefill(self, tokens, blocks, **params):
        prefill = request("prefill", tokens, {"do_remote_decode": True, **params})
        self.admit(prefill, blocks)
        params = self.scheduler.finished(prefill, blocks)
        self.step()
        return params

    def read(self):
        """A copy as [layer, head, slot, content], where a slot is block * size + token."""
        by_head = {}
        for rank, layers in enumerate(self.tensors):
            slots = torch.stack(layers).transpose(1, 2).flatten(2, 3).cpu()
            for local, head in enumerate(heads_of(rank, len(self.tensors), self.heads)):
                by_head.setdefault(head, slots[:, local])
        return torch.stack([by_head[head] for head in range(self.heads)], dim=1)

    def slots(self, blocks):
        return [block * self.block + token for block in blocks for token in range(self.block)]


def _join(ranks):
    mail = queue.Queue()

    def broadcast(path):
        for _ in range(ranks - 1 if path else 0):
            mail.put(path)
        return path or mail.get()

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(lambda rank: join_ranks(rank, ranks, broadcast), range(ranks)))
