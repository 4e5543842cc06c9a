"""Pools whose blocks share memory, compared with a plain list of each block's bytes."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvrelay.transfer import BlockTable, Pool, Receiver, Sender

SHAPE = 8, 2, 2, 4, 16  # of a layer
ARENA = torch.arange(1 << 14, dtype=torch.int32)  # each number is its own place


def layer():
    return torch.zeros(SHAPE)


@pytest.mark.parametrize(
    ("memory", "what"),
    [
        ([layer()[:1].expand(SHAPE)], "blocks"),
        ([layer()[:, :, :1].expand(SHAPE)], "heads"),
        ([layer()[:, :, :, :1].expand(SHAPE)], "tokens"),
        ([layer()[:, :1].expand(SHAPE)], "layers or parts"),
        (layer()[:, None].expand(8, 3, *SHAPE[1:]), "layers or parts"),
        ([layer().as_strided(SHAPE, (255, 128, 64, 16, 1))], "layers or parts"),
        ([layer().as_strided(SHAPE, (256, 128, 64, 8, 1))], "tokens"),
        ([twice := layer(), layer(), twice], "layers or parts"),
        ([twice[:7], twice[1:]], "layers or parts"),
    ],
)
def test_a_group_that_overlaps_itself_is_refused(memory, what):
    with pytest.raises(ValueError, match=f"the {what} of group 1 overlap"):
        Pool([layer()], memory)


@st.composite
def groups(draw):
    shape = [draw(st.integers(1, most)) for most in (5, 2, 2, 2, 3)]
    strides = [draw(st.integers(0, 40)) for _ in range(4)]
    offsets = draw(st.lists(st.integers(0, 80), min_size=1, max_size=2))
    return [ARENA.as_strided(shape, [*strides, 1], offset) for offset in offsets]


def overlaps_itself(group):
    places = torch.stack(group)
    return len(places.unique()) < places.numel()


@settings(max_examples=300)
@given(groups())
def test_any_strides_are_refused_just_if_two_numbers_share_a_place(group):
    if overlaps_itself(group):
        with pytest.raises(ValueError, match="overlap"):
            Pool(group)
    else:
        assert not Pool(group).aliases


@given(groups(), groups())
def test_the_blocks_that_two_groups_share_are_known(first, second):
    assume(not overlaps_itself(first) and not overlaps_itself(second))
    places = [[set(b.flatten().tolist()) for b in torch.stack(g, 1)] for g in (first, second)]
    expected = {
        (group, block, other)
        for group in (0, 1)
        for block, ours in enumerate(places[group])
        for other, theirs in enumerate(places[1 - group])
        if ours & theirs
    }
    found = {
        (alias.group, block, int(other))
        for alias in Pool(first, second).aliases
        for block in range(len(places[alias.group]))
        for other in alias.blocks_met(torch.tensor([block]).numpy(), len(places[alias.other]))
    }
    assert found == expected


def hybrid_cache():
    """As vLLM's: interleaved layers, and in each page either a state or four smaller blocks."""
    memory = torch.randn(3, 6, 256)  # layers, pages, numbers
    attention = [pages.view(24, 1, 4, 2, 8).transpose(2, 3) for pages in memory]
    states = [pages[:, :200].view(6, 1, 1, 1, 200) for pages in memory]
    return memory, Pool(attention, states)


async def test_groups_may_share_memory_as_long_as_no_two_pulled_blocks_do():
    (source, theirs), (target, ours) = hybrid_cache(), hybrid_cache()

    def prompt(blocks, page):
        tables = [BlockTable(blocks), BlockTable([page], 15)]
        return {"tables": tables, "num_tokens": 16, "digest": b"", "free": list}

    async with await Sender.start(theirs) as sender, await Receiver.start(ours) as receiver:
        first, second = (
            receiver.claim(sender.offer(**prompt(range(4), 1)).ticket) for _ in range(2)
        )
        with pytest.raises(ValueError, match="shares memory with block 2 of group 1"):
            first.pull(**prompt(range(8, 12), 2))
        first.pull(**prompt(range(8, 12), 3))
        with pytest.raises(ValueError, match=r"shares memory with block (8|9|10|11) of group 0"):
            second.pull(**prompt(range(16, 20), 2))
        second.pull(**prompt(range(16, 20), 5))
        await first.promise, await second.promise
    assert all(torch.equal(target[:, page], source[:, 0]) for page in (2, 4))
    assert all(torch.equal(target[:, page, :200], source[:, 1, :200]) for page in (3, 5))
