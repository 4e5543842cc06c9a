"""A decode step, beside the time that the device needs to read the weights and the KV once."""

import gc
import json
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from kvrelay.builtin.model.batch import Batch, Row, TokenRequest
from kvrelay.console.options import AsJson, require_torch
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import BlockTable, blocks_for
from kvrelay.core.sampling import SamplingParams

if TYPE_CHECKING:
    import torch

    from kvrelay.builtin.model.runner import Runner


LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
_TOKENS_PER_BLOCK = 32
_WARM_UP_STEPS = 3


def command(
    model: Annotated[
        str | None, typer.Option(help="A hub name or folder.", show_default="Llama 3 8B's shape")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cuda",
    batch: Annotated[int, typer.Option(min=1, help="Sequences in a step.")] = 32,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 30,
    graphs: Annotated[bool, typer.Option(help="Use CUDA graphs.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time decode steps, with random weights, against one read of the weights and the KV."""
    require_torch()
    from kvrelay.builtin.model.runner import Runner

    length = context + _WARM_UP_STEPS + steps
    pool_tokens = batch * blocks_for(length, _TOKENS_PER_BLOCK) * _TOKENS_PER_BLOCK
    with tempfile.TemporaryDirectory() as shape:
        Path(shape, "config.json").write_text(json.dumps(LLAMA_3_8B))
        settings = {
            "model": model or shape,
            "load_format": "dummy",
            "device": device,
            "max_batch_size": batch,
            "max_seq_len": length,
            "enable_cuda_graphs": graphs,
            "kv_cache_config": {"max_tokens": pool_tokens, "tokens_per_block": _TOKENS_PER_BLOCK},
        }
        try:
            config = msgspec.convert(settings, WorkerConfig)
        except msgspec.ValidationError:
            raise ConfigError(f"--device is {device!r}: it must be cpu, cuda or cuda:N") from None
        runner = Runner(config)
    try:
        result = _measure(runner, config, context, steps)
    finally:
        runner.shutdown()
    typer.echo(json.dumps(result) if as_json else _describe(result))


class _Sequence:
    def __init__(self, prompt: list[int], tables: list[list[int]]) -> None:
        self.tokens, self._prompt_length = prompt, len(prompt)
        self._tables = [BlockTable(blocks) for blocks in tables]

    def row(self, start: int, end: int) -> Row:
        sample = TokenRequest(SamplingParams(), self.tokens, self._prompt_length)
        return Row(
            self.tokens[start:end], start, self._tables, sample if end >= len(self.tokens) else None
        )


def _measure(runner: "Runner", config: WorkerConfig, context: int, steps: int) -> dict[str, Any]:
    batch, chunk = config.max_batch_size, config.max_num_tokens
    sequences = _scattered_sequences(runner, batch, context)

    def prefill(sequence: _Sequence) -> float:
        began = time.perf_counter()
        for start in range(0, context, chunk):
            picked = runner.run(Batch([sequence.row(start, start + chunk)]))
        sequence.tokens.append(picked[0].token_id)
        return time.perf_counter() - began

    def decode() -> None:
        rows = [s.row(len(s.tokens) - 1, len(s.tokens)) for s in sequences]
        for sequence, token in zip(sequences, runner.run(Batch(rows)), strict=True):
            sequence.tokens.append(token.token_id)

    prefill_seconds = statistics.median(map(prefill, sequences))
    step_seconds = _median_seconds(decode, steps)
    name, bandwidth = _memory_bandwidth(runner.device)
    element = runner.pool.tensors[0].itemsize
    kv_bytes = batch * sum(
        min(context, group.window or context) * group.token_elements(group.heads) * element
        for group in runner.layout.groups
    )
    limit_seconds = (runner.weight_bytes + kv_bytes) / bandwidth
    return {
        "device": name,
        "batch": batch,
        "context": context,
        "weight_bytes": runner.weight_bytes,
        "kv_bytes": kv_bytes,
        "memory_gbps": bandwidth / 1e9,
        "limit_ms": limit_seconds * 1e3,
        "step_ms": step_seconds * 1e3,
        "ratio": step_seconds / limit_seconds,
        "prefill_ms": prefill_seconds * 1e3,
    }


def _scattered_sequences(runner: "Runner", batch: int, context: int) -> list[_Sequence]:
    rng = random.Random(0)
    each = blocks_for(runner.max_seq_len, _TOKENS_PER_BLOCK)
    if min(runner.pool.size.blocks) < batch * each:
        raise ConfigError("the pool cannot hold that many tokens: lower --batch or --context")
    groups = [rng.sample(range(blocks), batch * each) for blocks in runner.pool.size.blocks]
    return [
        _Sequence(
            rng.choices(range(runner.vocab_size), k=context),
            [blocks[index::batch] for blocks in groups],
        )
        for index in range(batch)
    ]


def _memory_bandwidth(device: "torch.device") -> tuple[str, float]:
    """The device's name, and the better of a sum's and a copy's bytes a second."""
    import torch

    on_gpu = device.type == "cuda"
    source = torch.rand(2**29 if on_gpu else 2**25, device=device)
    target = torch.empty_like(source)
    # Reading one value back waits for the device.
    read = _median_seconds(lambda: source.sum().item(), 9)
    copy = _median_seconds(lambda: target.copy_(source)[0].item(), 9)
    name = torch.cuda.get_device_name(device) if on_gpu else "cpu"
    return name, source.nbytes / min(read, copy / 2)


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = timeit.repeat(work, gc.enable, number=1, repeat=_WARM_UP_STEPS + repeats)
    return statistics.median(seconds[_WARM_UP_STEPS:])


def _describe(result: dict[str, Any]) -> str:
    return (
        "{device}: {batch} sequences of {context:,} tokens\n"
        "  decode step          {step_ms:8.2f} ms, {ratio:.2f} x the limit\n"
        "  limit                {limit_ms:8.2f} ms, to read {gigabytes:.1f} GB "
        "at {memory_gbps:,.0f} GB/s\n"
        "  prefill of a prompt  {prefill_ms:8.2f} ms"
    ).format(**result, gigabytes=(result["weight_bytes"] + result["kv_bytes"]) / 1e9)
