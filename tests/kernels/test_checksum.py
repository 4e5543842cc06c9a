"""KV's checksum against its definition in Python's own integers, on each device."""

import itertools
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.kernels.checksum import Summer
from kvrelay.kernels.copy import Excerpt
from kvrelay.kernels.copy_cuda import FEW_BLOCKS, Heads, SummingCopier
from kvrelay.kernels.paged import Paged
from tests.kernels.test_copy import ORDERS, contents, examples, plain_gather, pools, random_pool


def weight(place):
    mixed = (place + 1) * 0x9E3779B97F4A7C15 % 2**64
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64
    return (mixed ^ mixed >> 32) | 1


def plain_checksum(packed):
    data = packed.flatten().view(torch.uint8).numpy().tobytes()
    words = enumerate(struct.iter_unpack("<I", data + bytes(-len(data) % 4)))
    return sum(word * weight(i % 64) * weight(64 + i // 64) for i, (word,) in words) % 2**64


def summing(excerpt):
    return Summer(None).begin(excerpt)


def checksum_of(pool):
    blocks, _, _, heads, tokens, _ = pool.shape
    every = np.arange(blocks, dtype=np.int32)
    return summing(Excerpt(Paged(pool), every, range(heads), blocks, tokens))()


@examples
@given(st.data())
def test_it_is_that_of_the_packed_bytes_in_any_layout(device, data):
    layers, blocks, heads = data.draw(pools(device))
    count, size, skip = data.draw(
        st.tuples(st.integers(1, 5), st.integers(1, 33), st.integers(-9, 20))
    )
    found = summing(Excerpt(Paged(layers), blocks, heads, count, size, skip))()
    assert found == plain_checksum(plain_gather(contents(layers), blocks, heads, count, size, skip))


@pytest.mark.parametrize("offset", [0, 1, 2, 4, 8])
def test_neither_alignment_nor_the_number_of_launches_changes_it(monkeypatch, device, offset):
    monkeypatch.setattr("kvrelay.kernels.copy_cuda.MAX_UNITS", 3000)
    monkeypatch.setattr("kvrelay.kernels.copy_cuda.SUMMING_GRID", 2)
    shape = torch.Size((2 * FEW_BLOCKS + 7, 1, 2, 1, 3, 16))
    memory = torch.randint(0, 256, [offset + shape.numel()], dtype=torch.uint8, device=device)
    pool = memory[offset:].view(shape)
    assert Paged(pool).unit.itemsize == (offset or 16)
    assert checksum_of(pool) == plain_checksum(pool.cpu())


def test_flipped_bits_and_exchanged_places_change_it(device):
    """The pool is nearly blank, so that only the weights can tell two places apart."""
    places = [0, 1, 4, 63, 64, 65, 128, 129, 1024, 3072]  # of words
    changes = [{place: bit} for place in places for bit in (1, -(2**31))]
    changes += [dict.fromkeys(two, -(2**31)) for two in itertools.combinations(places, 2)]
    found = set()
    for change in {}, *changes:
        words = torch.zeros(4096, dtype=torch.int32)
        words[list(change)] = torch.tensor(list(change.values()), dtype=torch.int32)
        found.add(checksum_of(words.view(4, 1, 2, 2, 4, 64).to(device)))
    assert len(found) == 1 + len(changes)


@pytest.mark.gpu
@examples
@given(st.data())
def test_a_copy_between_two_pools_takes_it_on_the_way(data):
    layers, origin, heads = data.draw(pools("cuda"))
    source = contents(layers)
    tokens, skip = data.draw(st.integers(1, 33)), data.draw(st.integers(-9, 20))
    shape = (6, *source.shape[1:3], len(heads), tokens, source.shape[5])
    order = data.draw(st.sampled_from(list(ORDERS.values())))
    target = random_pool(shape, order, source.dtype, "cuda")
    sides = Heads(Paged(layers).pages, heads.start), Heads(Paged(target).pages, 0)
    copier = SummingCopier(*sides, len(heads), tokens)
    for blocks in [4, 0, 2], [5]:
        copier.copy(origin, np.array(blocks, np.int32), len(blocks), skip)
        expected = plain_gather(source, origin, heads, len(blocks), tokens, skip)
        assert copier.checksum() == plain_checksum(expected)
        assert torch.equal(target[blocks].cpu(), expected)
