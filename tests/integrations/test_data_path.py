"""KV moves between tensors laid out as vLLM lays them out on a GPU."""

import msgspec
import pytest
import torch

from kvrelay.core.layout import blocks_for
from kvrelay.testing import wait_until
from tests.integrations.engines import BLOCKS, request

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
MLA = {"heads": 1, "content": 576, "backend": "FLASHMLA"}
PAIRS = {
    **{layout: ({"layout": layout}, {"layout": layout}) for layout in LAYOUTS},
    "NHD to HND": ({"layout": "LBNHC"}, {"backend": "FLASHINFER"}),
    "smaller blocks": ({"block": 64}, {"layout": "BLNHC"}),
    "larger blocks": ({"layout": "LBNHC"}, {"block": 32}),
    "kernel blocks": ({"block": 64, "kernel_block": 16}, {"block": 32, "kernel_block": 16}),
    "two ranks to one": ({"ranks": 2, "layout": "LBNHC"}, {}),
    "one rank to four": ({}, {"ranks": 4}),
    "two stages to one": ({"stages": (1, 3)}, {"ranks": 2}),
    "other stages": ({"stages": (3, 1), "ranks": 2}, {"stages": (1, 1, 2)}),
    "latent": (MLA, MLA | {"block": 32}),
    "one byte a number": ({"dtype": torch.uint8}, {"dtype": torch.uint8}),
}


@pytest.mark.parametrize(
    ("device", "mapped"),
    [
        ("cpu", False),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
        pytest.param("cuda", True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("pair", PAIRS)
def test_the_tokens_that_the_decoder_lacks_arrive_and_nothing_else_changes(
    start, pair, device, mapped
):
    ctx = start("ctx", device=device, **PAIRS[pair][0])
    gen = start("gen", device=device, allow_mapped_reads=mapped, **PAIRS[pair][1])
    tokens, cached = 150, 32
    ours = [7, 8, 9, 2, 20, 4, 15, 16, 1, 11][: blocks_for(tokens, ctx.block)]
    theirs = [3, 12, 13, 14, 5, 22, 9, 1, 18, 17][: blocks_for(tokens, gen.block)]
    sent, before = ctx.read(), gen.read()

    gen.admit(request("decode", tokens, ctx.prefill(tokens, ours)), theirs, cached=cached)

    assert gen.run() == [("decode", True)]
    assert ctx.run() == [("prefill", True)]
    after, wanted = gen.read(), slice(cached, tokens)
    assert torch.equal(after[:, :, gen.slots(theirs)[wanted]], sent[:, :, ctx.slots(ours)[wanted]])
    others = gen.slots(set(range(BLOCKS)) - set(theirs[cached // gen.block :]))
    assert torch.equal(after[:, :, others], before[:, :, others])


@pytest.mark.parametrize("theirs", [{"block": 32}, {"backend": "FLASH_ATTN"}, {"layout": "LBNHC"}])
def test_blocks_that_a_back_end_packs_its_own_way_are_never_converted(start, theirs, caplog):
    ctx, gen = start("ctx", backend="CPU_ATTN"), start("gen", **{"backend": "CPU_ATTN"} | theirs)

    gen.admit(request("decode", 20, ctx.prefill(20, [1, 2])), [1, 2])

    assert gen.run() == [("decode", False)]
    assert "CPU_ATTN HNC blocks of 16" in caplog.text


@pytest.mark.parametrize("stages", [(4,), (1, 3)])
def test_of_a_layer_with_a_window_only_that_moves(start, stages):
    ctx, gen = start("ctx", window=20, stages=stages), start("gen", window=20)
    sent, before = ctx.read(), gen.read()

    params = ctx.prefill(65, [1, 2, 3, 4], [0, 0, 5, 6])
    gen.admit(request("decode", 65, params), [7, 8, 9, 10], [0, 0, 11, 12])

    assert gen.run() == [("decode", True)]
    before[0::2, :, gen.slots([7, 8, 9, 10])] = sent[0::2, :, ctx.slots([1, 2, 3, 4])]
    before[1::2, :, gen.slots([11, 12])] = sent[1::2, :, ctx.slots([5, 6])]
    assert torch.equal(gen.read(), before)


def test_quantized_kv_does_not_move_between_other_scales(start, caplog):
    ctx, gen = start("ctx", dtype=torch.uint8), start("gen", dtype=torch.uint8, scale=0.5)

    gen.admit(request("decode", 20, ctx.prefill(20, [1, 2])), [1, 2])

    assert gen.run() == [("decode", False)]
    assert "scales" in caplog.text


def test_servers_with_both_roles_hand_off_either_way(start):
    one, other = start("ctx", "gen", ranks=2), start("ctx", "gen")
    for ctx, gen, ours, theirs in (one, other, [1, 2], [3, 4]), (other, one, [5, 6], [7, 8]):
        gen.admit(request("decode", 32, ctx.prefill(32, ours)), theirs)

        assert (gen.run(), ctx.run()) == ([("decode", True)], [("prefill", True)])
        assert torch.equal(gen.read()[:, :, gen.slots(theirs)], ctx.read()[:, :, ctx.slots(ours)])


def follow_a_prefill(ctx, gen):
    """The decoder has been waiting since before the first 40 of 64 tokens were computed."""
    asked = {"do_remote_decode": True, "transfer_id": "id", "schedule_style": "generation_first"}
    ctx.admit(prefill := request("prefill", 64, asked), [1, 2, 3, 4])
    ticket = msgspec.structs.replace(ctx.leader.blank_ticket, transfer_id="id")
    params = {"do_remote_prefill": True, "tickets": [msgspec.to_builtins(ticket)]}
    gen.admit(request("decode", 64, params), [5, 6, 7, 8])
    prefill.num_computed_tokens, prefill.num_in_flight_tokens = 64, 24
    ctx.step()
    wait_until(lambda: arrived(ctx, gen)[:2] == [True, True], "the first chunk")
    return prefill


def arrived(ctx, gen):
    sent, got = ctx.read(), gen.read()
    return [
        torch.equal(sent[:, :, ctx.slots([n])], got[:, :, gen.slots([n + 4])]) for n in range(1, 5)
    ]


def test_a_finished_chunk_moves_during_the_next(start):
    ctx, gen = start("ctx"), start("gen")
    prefill = follow_a_prefill(ctx, gen)
    assert arrived(ctx, gen) == [True, True, False, False]

    ctx.scheduler.finished(prefill, ctx.blocks["prefill"])

    assert (ctx.run(), gen.run()) == ([("prefill", True)], [("decode", True)])
    assert all(arrived(ctx, gen))


def test_a_prefill_that_is_preempted_fails_the_load_that_follows_it(start):
    ctx, gen = start("ctx"), start("gen")
    prefill = follow_a_prefill(ctx, gen)

    ctx.step(preempted=["prefill"])

    assert gen.run() == [("decode", False)]
    ctx.scheduler.finished(prefill, ([9, 10, 11, 12],))
    assert ctx.run() == [("prefill", True)]
