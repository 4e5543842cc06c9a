"""Generates with a Runner alone, on blocks that are scattered and otherwise full of NaN."""

import contextlib
import random

import msgspec

from kvrelay.builtin.cache.ops import Poison
from kvrelay.builtin.model.batch import Batch, Row, TokenRequest
from kvrelay.builtin.model.runner import Runner
from kvrelay.core.config import WorkerConfig
from kvrelay.core.layout import BlockTable, blocks_for
from kvrelay.core.sampling import SamplingParams

GREEDY = SamplingParams()


def worker_config(model, *, cache=None, **settings):
    cache = {"max_tokens": 2048, "tokens_per_block": 8, **(cache or {})}
    defaults = {"model": str(model), "device": "cpu", "dtype": "float32", "num_threads": 1}
    return msgspec.convert({**defaults, "kv_cache_config": cache, **settings}, WorkerConfig)


@contextlib.contextmanager
def running(model, *, hooks=None, **settings):
    runner = Runner(worker_config(model, **settings), **(hooks or {}))
    try:
        yield runner
    finally:
        runner.shutdown()


def random_prompts(*lengths, vocabulary=256):
    rng = random.Random(sum(lengths))
    return [[rng.randrange(vocabulary) for _ in range(length)] for length in lengths]


def generate(runner, prompts, count, *, chunk=13, params=GREEDY):
    """`count` sampled tokens for each prompt, all in one batch, prefilled `chunk` at a time."""
    size, groups = runner.layout.tokens_per_block, runner.layout.groups
    free = [random.Random(0).sample(range(n), n) for n in runner.pool.size.blocks]
    runner.run(Batch(ops=[Poison(group, list(blocks)) for group, blocks in enumerate(free)]))
    held = [
        [[blocks.pop() for _ in range(blocks_for(len(prompt) + count, size))] for blocks in free]
        for prompt in prompts
    ]
    tokens = [list(prompt) for prompt in prompts]
    computed = [0] * len(prompts)
    outputs = [[] for _ in prompts]
    while active := [i for i, output in enumerate(outputs) if len(output) < count]:
        rows, sampled = [], []
        for i in active:
            position, computed[i] = computed[i], min(computed[i] + chunk, len(tokens[i]))
            firsts = [group.first_needed(position) // size for group in groups]
            tables = [BlockTable(b[n:], n * size) for b, n in zip(held[i], firsts, strict=True)]
            sample = TokenRequest(params, tokens[i], len(prompts[i]))
            if computed[i] == len(tokens[i]):
                sampled.append(i)
            part = tokens[i][position : computed[i]]
            rows.append(Row(part, position, tables, sample if i in sampled else None))
        for i, token in zip(sampled, runner.run(Batch(rows)), strict=True):
            tokens[i].append(token.token_id)
            outputs[i].append(token)
    return outputs


def generate_ids(*args, **options):
    return [[token.token_id for token in output] for output in generate(*args, **options)]
