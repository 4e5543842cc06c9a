"""Pools whose layers are split over stages, and whose groups differ in kind."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch

from kvrelay.core.layout import heads_of
from kvrelay.transfer import BlockTable, Pool, Sender, TransferError
from tests.transfer.pair import Pair

HEADS, TOKENS = 2, 13
# Attention, a recurrent state and a draft layer: layers, parts, block size and dim.
GROUPS = [(5, 2, 4, 8), (2, 1, 1, 40), (1, 2, 8, 8)]
TABLES = [BlockTable([3, 0, 5, 1]), BlockTable([2], TOKENS - 1), BlockTable([4, 1])]


def model(stages, device, ranks=1, draft=True):
    """The whole model's KV, and each rank's view of it. `stages` leaves the draft layer out."""
    groups = GROUPS[: 2 + draft]
    stages = [*stages, [0] * (len(stages[0]) - 1) + [1]][: len(groups)]
    whole = [torch.rand(6, n, parts, HEADS, *rest, device=device) for n, parts, *rest in groups]
    layers = [[slice(*ends) for ends in pairwise(accumulate(s, initial=0))] for s in stages]
    heads = [heads_of(rank, ranks, HEADS) for rank in range(ranks)]
    pools = [
        Pool(
            *(kv[:, held, :, h.start : h.stop] for kv, held in zip(whole, stage, strict=True)),
            heads=[HEADS] * len(groups),
            stages=stages,
            optional=draft,
        )
        for stage in zip(*layers, strict=True)
        for h in heads
    ]
    return SimpleNamespace(whole=whole, pools=pools)


async def hand_off(source, target, **settings):
    """Whether each group that both have has arrived."""
    prompt = {"num_tokens": TOKENS, "digest": b"", "free": list}
    async with Pair(source, target, gen=settings) as pair:
        claim = pair.receiver.claim(pair.sender.offer(TABLES[: len(source.whole)], **prompt).ticket)
        claim.pull(TABLES[: len(target.whole)], **prompt)
        await claim.promise
    groups = zip(source.whole, target.whole, TABLES, strict=False)
    return [torch.equal(sent[table.blocks], got[table.blocks]) for sent, got, table in groups]


@pytest.mark.parametrize("tls", ["all", "tcp"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"stages": [[2, 3], [2, 0]]}, {"stages": [[5], [2]], "ranks": 2}),
        ({"stages": [[1, 4], [1, 1]], "ranks": 2}, {"stages": [[3, 1, 1], [0, 2, 0]]}),
    ],
)
async def test_the_two_sides_may_split_their_layers_differently(
    monkeypatch, device, tls, theirs, ours
):
    monkeypatch.setenv("UCX_TLS", tls)
    source, target = model(device=device, **theirs), model(device=device, **ours)
    assert await hand_off(source, target, verify_transfers=True) == [True] * 3


@pytest.mark.parametrize("drafts", [(True, False), (False, True)])
async def test_an_optional_group_that_one_side_lacks_is_left_out(device, drafts):
    source, target = (model([[5], [2]], device, draft=draft) for draft in drafts)
    assert await hand_off(source, target) == [True, True]


async def test_stages_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="1 ranks cannot be divided over 2 stages"):
        await Sender.start(model([[2, 3], [1, 1]], "cpu").pools[0])
    source, target = model([[0, 5], [0, 2]], "cpu"), model([[5], [2]], "cpu")
    with pytest.raises(TransferError, match="first stages must have a layer in common"):
        await hand_off(source, target)
