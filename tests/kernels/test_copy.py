"""Gather and scatter against plain indexing, for pools in every order."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvrelay.kernels import paged as paged_module
from kvrelay.kernels.copy import Excerpt, gathering, scattering
from kvrelay.kernels.copy_cuda import FEW_BLOCKS, Copier, Heads
from kvrelay.kernels.paged import Paged

# The order in memory of [blocks, layers, parts, heads, tokens, dim].
ORDERS = {
    "block-major HND": (0, 1, 2, 3, 4),
    "block-major NHD": (0, 1, 2, 4, 3),
    "layer-major HND": (1, 0, 2, 3, 4),
    "K and V planes, NHD": (1, 2, 0, 4, 3),
    "K beside V, HND": (1, 0, 3, 4, 2),
}
examples = settings(max_examples=120, suppress_health_check=list(HealthCheck))


def random_pool(shape, order, dtype, device):
    stored = torch.randint(-100, 100, [shape[axis] for axis in (*order, 5)], device=device)
    return stored.to(dtype).permute(*np.argsort(order).tolist(), 5)


@st.composite
def pools(draw, device):
    shape = (
        12,
        draw(st.integers(1, 3)),
        draw(st.integers(1, 2)),
        draw(st.sampled_from([1, 2, 3, 4])),
        draw(st.sampled_from([1, 3, 4, 16])),
        draw(st.sampled_from([1, 3, 4, 8, 24])),
    )
    order = ORDERS[draw(st.sampled_from(list(ORDERS)))]
    dtype = draw(st.sampled_from([torch.int8, torch.bfloat16, torch.float32]))
    pool = random_pool(shape, order, dtype, device)
    match draw(st.sampled_from(["whole", "views of layers", "separate layers"])):
        case "whole":
            layers = pool
        case "views of layers":
            layers = pool.unbind(1)
        case _:
            layers = [layer.clone() for layer in pool.unbind(1)]
    first = draw(st.integers(0, shape[3] - 1))
    heads = range(first, draw(st.integers(first + 1, shape[3])))
    blocks = draw(st.lists(st.integers(0, 11), min_size=1, max_size=8, unique=True))
    return layers, np.array(blocks, np.int32), heads


def contents(layers):
    return (layers if isinstance(layers, torch.Tensor) else torch.stack(layers, 1)).cpu().clone()


def plain_gather(pool, blocks, heads, count, tokens_per_block, skip):
    size = pool.shape[4]
    packed = []
    for token in range(skip, skip + count * tokens_per_block):
        block, slot = divmod(min(max(token, 0), len(blocks) * size - 1), size)
        packed.append(pool[blocks[block], :, :, heads.start : heads.stop, slot])
    return torch.stack(packed).unflatten(0, (count, tokens_per_block)).movedim(1, 4).contiguous()


def check_gather(layers, blocks, heads, count, tokens_per_block, skip, device):
    expected = plain_gather(contents(layers), blocks, heads, count, tokens_per_block, skip)
    packed = torch.full((expected.nbytes + 32,), 171, dtype=torch.uint8, device=device)
    gathering(Excerpt(Paged(layers), blocks, heads, count, tokens_per_block, skip), packed)()
    assert torch.equal(packed[:-32].cpu(), expected.flatten().view(torch.uint8))
    assert (packed[-32:] == 171).all()


@examples
@given(st.data())
def test_gather_converts_as_plain_indexing_does(device, data):
    layers, blocks, heads = data.draw(pools(device))
    if data.draw(st.booleans()):
        conversion = len(blocks), Paged(layers).tokens_per_block, 0
    else:
        conversion = data.draw(
            st.tuples(st.integers(1, 5), st.integers(1, 33), st.integers(-9, 20))
        )
    check_gather(layers, blocks, heads, *conversion, device)


@examples
@given(st.data())
def test_scatter_writes_its_blocks_and_heads_and_nothing_else(device, data):
    layers, blocks, heads = data.draw(pools(device))
    expected = contents(layers)
    where = blocks.tolist(), slice(None), slice(None), slice(heads.start, heads.stop)
    values = torch.randint(-100, 100, expected[where].shape).to(expected.dtype)
    expected[where] = values
    packed = values.flatten().view(torch.uint8).to(device)
    scattering(Paged(layers), blocks, heads, packed)()
    assert torch.equal(contents(layers), expected)


@pytest.mark.gpu
@examples
@given(st.data())
def test_a_copy_between_two_pools_converts_as_plain_indexing_does(data):
    layers, origin, heads = data.draw(pools("cuda"))
    source = contents(layers)
    tokens, skip = data.draw(st.integers(1, 33)), data.draw(st.integers(-9, 20))
    shape = (6, *source.shape[1:3], len(heads) + 1, tokens, source.shape[5])
    order = data.draw(st.sampled_from(list(ORDERS.values())))
    target = random_pool(shape, order, source.dtype, "cuda")
    blocks = np.array(data.draw(st.lists(st.integers(0, 5), min_size=1, unique=True)), np.int32)
    expected = contents(target)
    expected[blocks.tolist(), :, :, 1:] = plain_gather(
        source, origin, heads, len(blocks), tokens, skip
    )
    sides = Heads(Paged(layers).pages, heads.start), Heads(Paged(target).pages, 1)
    Copier(*sides, len(heads), tokens).copy(origin, blocks, len(blocks), skip)
    assert torch.equal(target.cpu(), expected)


@pytest.mark.parametrize(("tokens_per_block", "skip"), [(2, 0), (1, 1), (5, -3)])
def test_more_blocks_than_one_launch_takes(monkeypatch, device, tokens_per_block, skip):
    monkeypatch.setattr("kvrelay.kernels.copy_cuda.MAX_UNITS", 4096)
    blocks = np.random.default_rng(0).permutation(8 * FEW_BLOCKS + 7).astype(np.int32)
    pool = random_pool((len(blocks), 1, 2, 1, 2, 8), ORDERS["layer-major HND"], torch.half, device)
    count = 2 * len(blocks) // tokens_per_block
    check_gather(pool, blocks, range(1), count, tokens_per_block, skip, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [8, 32768], ids=["by a kernel", "by copies"])
def test_pinned_host_memory_is_a_packed_buffer_too(dim):
    pool = random_pool((12, 1, 2, 1, 4, dim), ORDERS["block-major HND"], torch.float32, "cuda")
    before, taken, filled = pool.cpu(), [0, 1, 2, 7, 5], [11, 3, 4, 9, 8]
    packed = torch.zeros(before[taken].nbytes, dtype=torch.uint8, pin_memory=True)
    gathering(Excerpt(Paged(pool), np.array(taken, np.int32), range(1), 5, 4), packed)()
    scattering(Paged(pool), np.array(filled, np.int32), range(1), packed)()
    before[filled] = before[taken]
    assert torch.equal(pool.cpu(), before)
    assert torch.equal(packed, before[taken].flatten().view(torch.uint8))


def test_every_bit_pattern_survives(device):
    bits = torch.randint(0, 256, (64, 1, 1, 1, 64, 64), dtype=torch.uint8, device=device)
    bits[..., 6::8], bits[..., 7::8] = 0xF0, 0x7F  # signalling NaNs, when seen as doubles
    check_gather(bits, np.arange(64, dtype=np.int32), range(1), 64, 64, 0, device)


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        (torch.zeros(4, 4), "KV memory is a tensor"),
        ([], "KV memory is a tensor"),
        ([torch.zeros(2, 2, 1, 4, 8), torch.zeros(2, 2, 1, 4, 4)], "differ in shape"),
        (torch.zeros(2, 1, 2, 1, 4, 8).transpose(4, 5), "must be contiguous"),
    ],
)
def test_memory_that_is_not_a_pool_is_refused(memory, cause):
    with pytest.raises(ValueError, match=cause):
        Paged(memory)


def test_threads_that_first_use_a_pool_together_get_the_same_table(monkeypatch):
    """One that was dropped would be given to another tensor, while a kernel still read it."""
    together, make = threading.Barrier(2), paged_module.Pages

    def make_with_the_other(*arguments):
        together.wait(10)
        return make(*arguments)

    monkeypatch.setattr(paged_module, "Pages", make_with_the_other)
    paged = Paged(torch.zeros(2, 1, 2, 1, 4, 8))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: paged.pages, range(2))
    assert first is second is paged.pages
