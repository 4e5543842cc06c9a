"""`kvrelay bench kernels`: gather and scatter alone, beside one contiguous copy."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from kvrelay.console.options import AsJson, require_device
from kvrelay.console.tables import figures, plain_console


class Shape(NamedTuple):
    """A pool of bfloat16, and what its blocks become."""

    name: str
    layers: int = 32
    parts: int = 2
    heads: int = 8
    tokens: int = 32
    dim: int = 128
    order: tuple[int, ...] = (0, 1, 2, 3, 4)  # in memory, of [blocks, layers, parts, heads, tokens]
    moved_heads: int | None = None
    packed_tokens: int | None = None


SHAPES = [
    Shape("4 MiB blocks"),
    Shape("32 KiB blocks", layers=1, heads=4, tokens=16),
    Shape("16 to 128 tokens a block", tokens=16, packed_tokens=128),
    Shape("per-layer, HND", order=(1, 0, 2, 3, 4)),
    Shape("per-layer, NHD", order=(1, 2, 0, 4, 3)),
    Shape("2 of 8 heads, NHD", order=(1, 2, 0, 4, 3), moved_heads=2),
    Shape("per-layer, latent head", parts=1, heads=1, dim=576, order=(1, 0, 2, 3, 4)),
]


def command(
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    total_mib: Annotated[int, typer.Option(min=16, help="How many MiB each run copies.")] = 512,
    repeats: Annotated[int, typer.Option(min=1, help="How often to time each row.")] = 15,
    as_json: AsJson = False,
) -> None:
    """Time gather and scatter on scattered blocks, with and without a change of layout."""
    require_device(device)
    rows = list(_rows(device, total_mib << 20, repeats))
    if as_json:
        print(json.dumps({"rows": rows}))
        return
    table = figures("pool", "gather", "scatter", title="GB/s, and share of one contiguous copy")
    for row in rows:
        rates = row["gather_gbps"], row["scatter_gbps"]
        table.add_row(row["pool"], *(f"{r:.1f} ({r / row['copy_gbps']:.0%})" for r in rates))
    plain_console().print(table)


def _rows(device: str, nbytes: int, repeats: int) -> Iterator[dict[str, Any]]:
    import torch

    from kvrelay.bench.transfer.workload import copy_seconds

    torch.set_num_threads(1)
    limit = nbytes / copy_seconds(nbytes, device, repeats) / 1e9
    for shape in SHAPES:
        yield {"pool": shape.name, **_rates(shape, device, nbytes, repeats), "copy_gbps": limit}


def _rates(shape: Shape, device: str, nbytes: int, repeats: int) -> dict[str, float]:
    import numpy as np
    import torch

    from kvrelay.bench.transfer.workload import median_seconds
    from kvrelay.kernels.copy import Excerpt, gathering, scattering
    from kvrelay.kernels.paged import Paged, allocate

    heads = range(shape.moved_heads or shape.heads)
    packed_tokens = shape.packed_tokens or shape.tokens
    token_bytes = shape.layers * shape.parts * len(heads) * shape.dim * 2
    count = nbytes // (token_bytes * packed_tokens)
    blocks = np.random.default_rng(0).permutation(count * packed_tokens // shape.tokens)
    sizes = len(blocks), shape.layers, shape.parts, shape.heads, shape.tokens
    memory = allocate([*(sizes[axis] for axis in shape.order), shape.dim], torch.int16, device)
    paged = Paged(memory.random_().permute(*np.argsort(shape.order).tolist(), 5))
    packed = allocate([count * packed_tokens * token_bytes], torch.uint8, device)
    where = paged, blocks.astype(np.int32), heads
    work = gathering(Excerpt(*where, count, packed_tokens), packed), scattering(*where, packed)
    gather, scatter = (packed.nbytes / median_seconds(copy, device, repeats) / 1e9 for copy in work)
    return {"gather_gbps": gather, "scatter_gbps": scatter}
