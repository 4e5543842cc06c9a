"""Both sides of the connector, real, under a stand-in for vLLM's engine loop."""

import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, product
from types import SimpleNamespace

import torch

from kvrelay.core.config import load_config
from kvrelay.core.layout import heads_of
from kvrelay.integrations.vllm.groups import read_groups
from kvrelay.integrations.vllm.scheduler.side import SchedulerSide
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.worker.layers import describe_layers
from kvrelay.integrations.vllm.worker.layout import Cache
from kvrelay.integrations.vllm.worker.ranks import FollowingRank, LeadingRank
from kvrelay.node.engine import Identity
from kvrelay.node.ranks import join_ranks
from kvrelay.node.weights import Weights

LAYERS, BLOCKS = 4, 24


def allocate(layout, shape, dtype, device):
    """As vLLM does: one allocation in the order that `layout` spells, and a view for each layer."""
    sizes = dict(zip("LBHNC", shape, strict=True))
    memory = torch.randint(1, 200, [sizes[axis] for axis in layout], device=device).to(dtype)
    return list(memory.permute([layout.index(axis) for axis in "LBHNC"]))


def request(key, tokens, params, **fields):
    usual = {
        "num_computed_tokens": 0,
        "num_in_flight_tokens": 0,
        "num_output_tokens": 0,
        "sampling_params": SimpleNamespace(skip_reading_prefix_cache=False),
        "block_hashes": [],
        "update_block_hashes": lambda: None,
        "abort_immediately": False,
        "status": SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        **dict.fromkeys(["cache_salt", "lora_request", "mm_features", "prompt_embeds"]),
        "prefill_stats": SimpleNamespace(num_local_cached_tokens=0),
    }
    return SimpleNamespace(
        request_id=key,
        prompt_token_ids=list(range(tokens)),
        _all_token_ids=list(range(tokens)),
        num_prompt_tokens=tokens,
        num_tokens=tokens,
        kv_transfer_params=params,
        **usual | fields,
    )


def checkpoint(value):
    return [("weight", torch.full([3000], float(value)))]


def adapter(name, content, number=1):
    """Under the stand-in engine, its path is its content."""
    return SimpleNamespace(lora_name=name, lora_path=content, adapter_id=number)


def spec(kind="FullAttentionSpec", **fields):
    usual = {"block_size": 16, "tokens_per_state": 1, "num_heads": 2, "num_kv_heads": 2}
    usual |= {"max_tp_shards": None, "extra_retained_tokens": 0, "tp_replicated": False}
    return type(kind, (), usual | fields)()


def cache_groups(*specs, names=None):
    """As vLLM 0.32 describes them. The layers are dealt out to the groups in turn."""
    usual = {"host_resident": False, "enable_kv_transfer": True}
    groups = [
        SimpleNamespace(
            kv_cache_spec=each,
            layer_names=[f"layers.{n}" for n in names or () if n % len(specs) == index],
            **usual,
        )
        for index, each in enumerate(specs)
    ]
    return read_groups(SimpleNamespace(kv_cache_groups=groups))


class Attention(torch.nn.Module):
    def __init__(self, backend, scale):
        super().__init__()
        self.get_attn_backend = lambda: SimpleNamespace(get_name=lambda: backend)
        self.register_buffer("_k_scale", torch.tensor(scale))


class Engine:
    """`stages` has the number of layers in each, and `window` gives every other layer one."""

    def __init__(
        self,
        *roles,
        layout="LBHNC",
        block=16,
        kernel_block=None,
        heads=4,
        content=32,
        ranks=1,
        stages=(LAYERS,),
        window=None,
        dtype=torch.bfloat16,
        scale=1.0,
        device="cpu",
        backend="FLASH_ATTN",
        kv_settings=(),
        leader=LeadingRank,
        **transceiver,
    ):
        self.block, self.heads, self.ranks, size = block, heads, ranks, kernel_block or block
        share = len(heads_of(0, ranks, heads))
        shared = {"block_size": block, "num_heads": share, "num_kv_heads": share}
        specs = [spec(**shared)]
        if window:
            specs.append(spec("SlidingWindowSpec", sliding_window=window, **shared))
        vllm_config = SimpleNamespace(
            compilation_config=SimpleNamespace(
                static_forward_context=defaultdict(lambda: Attention(backend, scale))
            ),
            parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
            model_config=SimpleNamespace(use_mla=False, get_total_num_kv_heads=lambda: heads),
            speculative_config=None,
        )
        self.tensors, layers = [], []
        for bounds, _ in product(pairwise(accumulate(stages, initial=0)), range(ranks)):
            numbers = range(*bounds)
            shape = len(numbers), BLOCKS * block // size, share, size, content
            memory = allocate(layout, shape, dtype, device)
            tensors = {f"layers.{n}": layer for n, layer in zip(numbers, memory, strict=True)}
            groups = cache_groups(*specs, names=numbers)
            self.tensors.append(tensors)
            layers.append(list(describe_layers(vllm_config, groups, tensors)))
        caches = [
            Cache(tensors, layers, rank=rank, stages=len(stages), num_blocks=BLOCKS)
            for rank, tensors in enumerate(self.tensors)
        ]
        given = {"cache_transceiver_config": {"staging_mib": 16, **transceiver}}
        config = load_config(None, given).section(roles[0])
        joined = {role: join([config] * len(caches), role) for role in roles}
        sockets = [{role: joined[role][rank] for role in roles} for rank in range(len(caches))]
        self.followers = [
            FollowingRank(config, *own) for own in zip(caches[1:], sockets[1:], strict=True)
        ]
        settings = Settings(roles=roles, config=config, stops_short=bool(window))
        self.weights = Weights(checkpoint(0), list, lambda a: a.lora_path, lambda a: True)
        identity = Identity(f"model as {caches[0].format}", dict(kv_settings), self.weights)
        self.leader = leader(settings, caches[0], identity, sockets[0])
        self.is_paused, self._words = False, Counter()
        self.scheduler = SchedulerSide(settings, lambda: self.is_paused)
        self.scheduler.offers.blank_ticket = self.leader.blank_ticket
        self.blocks = {}  # by request
        manager = SimpleNamespace(
            get_block_ids=self.blocks.get,
            block_pool=SimpleNamespace(
                num_gpu_blocks=BLOCKS, get_num_free_blocks=lambda: 0, cached_block_hash_to_block={}
            ),
        )
        self.scheduler.bind(manager)
        self.results = []

    def shutdown(self):
        for rank in self.leader, *self.followers:
            rank.shutdown()

    def step(self, preempted=(), scheduled=(), returns=True):
        """As in vLLM, a transfer has ended once every rank has said so."""
        step, failed = self.scheduler.step(dict.fromkeys(scheduled, 1), preempted), set()
        for rank in self.leader, *self.followers:
            rank.begin_step(step)
            results = rank.end_step()
            self._words.update(results.sent | results.loaded)
            failed |= results.failed
        if returns:
            self.scheduler.note_returned(step.number)
        ended = [key for key, words in self._words.items() if words > len(self.followers)]
        assert all(self._words.pop(key) == 1 + len(self.followers) for key in ended)
        self.scheduler.settled(ended, {})
        self.results += [(key, key not in failed) for key in ended]
        return step

    def run(self):
        """Step for as long as the connector asks, as an idle vLLM does. Returns what it said."""
        deadline = time.monotonic() + 30
        while self.scheduler.needs_step:
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        results, self.results = self.results, []
        return results

    def admit(self, request, *blocks, cached=0):
        """`blocks` has a list for each cache group."""
        self.blocks[request.request_id] = blocks
        self.scheduler.arrive(request)
        to_load = self.scheduler.tokens_to_load(request, cached)
        self.scheduler.allocated(request, SimpleNamespace(get_block_ids=lambda: blocks), to_load)
        self.step()

    def prefill(self, tokens, *blocks, adapter=None, **params):
        prefill = request(
            "prefill", tokens, {"do_remote_decode": True, **params}, lora_request=adapter
        )
        self.admit(prefill, *blocks)
        _, params = self.scheduler.finished(prefill, blocks)
        self.step()
        return params

    def read(self):
        """A copy as [layer, head, slot, content], where a slot is block * size + token."""
        found = defaultdict(dict)
        for rank, layers in enumerate(self.tensors):
            for name, layer in layers.items():
                slots = layer.transpose(0, 1).flatten(1, 2).cpu()
                for local, head in enumerate(heads_of(rank % self.ranks, self.ranks, self.heads)):
                    found[name].setdefault(head, slots[local])
        return torch.stack([torch.stack(list(heads.values())) for heads in found.values()])

    def slots(self, blocks):
        return [block * self.block + token for block in blocks for token in range(self.block)]


def join(configs, role="ctx"):
    """Each rank's sockets. The ranks are threads."""
    values, barrier = [None] * len(configs), threading.Barrier(len(configs))

    def join_as(rank):
        def gather(value):
            barrier.wait(30)
            values[rank] = value
            barrier.wait(30)
            return list(values)

        return join_ranks(rank, gather, configs[rank], [role])[role]

    with ThreadPoolExecutor(len(configs)) as threads:
        return list(threads.map(join_as, range(len(configs))))
