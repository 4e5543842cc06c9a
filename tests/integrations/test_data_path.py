"""KV moves between tensors laid out as vLLM lays them out on a GPU."""

import threading
from types import SimpleNamespace

import msgspec
import pytest
import torch

from kvrelay.core.layout import blocks_for
from kvrelay.integrations.vllm.worker import ranks as worker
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
    ctx.step(scheduled=["prefill"])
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
    keeps_blocks, reply = ctx.scheduler.finished(prefill, ([9, 10, 11, 12],))
    assert (keeps_blocks, reply["preempted"], ctx.run()) == (False, True, [])


def test_a_cache_hit_is_not_granted_until_the_step_that_may_be_writing_it_has_returned(start):
    ctx, asked = start("ctx"), {"do_remote_decode": True, "schedule_style": "generation_first"}
    ctx.admit(prefill := request("prefill", 64, asked, num_computed_tokens=48), [1, 2, 3, 4])

    first = ctx.step(scheduled=["prefill"], returns=False)
    prefill.num_computed_tokens, prefill.num_in_flight_tokens = 56, 8
    second = ctx.step()
    prefill.num_in_flight_tokens = 0

    assert [step.orders[-1].ready_tokens for step in (first, second, ctx.step())] == [0, 0, 56]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_rest_of_a_loads_last_block_is_zeroed(start, ranks):
    ctx, gen = (start(role, block=64, kernel_block=16, ranks=ranks) for role in ("ctx", "gen"))
    for tensors in gen.tensors:
        for layer in tensors.values():
            layer.fill_(torch.nan)

    gen.admit(request("decode", 20, ctx.prefill(20, [1])), [2])

    assert gen.run() == [("decode", True)]
    loaded = gen.read()[:, :, gen.slots([2])]
    assert torch.equal(loaded[:, :, :20], ctx.read()[:, :, ctx.slots([1])[:20]])
    assert not loaded.isnan().any()
    assert gen.read()[:, :, gen.slots([1, 3])].isnan().all()


@pytest.mark.parametrize("late", ["ctx", "gen"])
def test_no_byte_moves_until_the_kernels_of_the_returned_step_have_ended(start, monkeypatch, late):
    ctx, gen, drafted = start("ctx"), start("gen"), threading.Event()
    pool = {"ctx": ctx, "gen": gen}[late].leader._cache.pool
    event = SimpleNamespace(query=drafted.is_set)
    monkeypatch.setattr(worker, "event_for", lambda asked: event if asked is pool else None)

    gen.admit(request("decode", 64, ctx.prefill(64, [1, 2, 3, 4])), [5, 6, 7, 8])
    for _ in range(30):
        gen.step()

    assert not any(arrived(ctx, gen))
    drafted.set()
    assert (gen.run(), all(arrived(ctx, gen))) == ([("decode", True)], True)


@pytest.mark.gpu
def test_a_drafter_that_is_still_writing_is_waited_for(start):
    ctx, gen = start("ctx", device="cuda"), start("gen", device="cuda")
    gen.admit(request("warm", 16, ctx.prefill(16, [9])), [9])
    gen.run(), ctx.run()
    ctx.admit(prefill := request("prefill", 64, {"do_remote_decode": True}), [1, 2, 3, 4])
    with torch.cuda.stream(torch.cuda.Stream()):  # ctx's own, since both share this process
        for layer in ctx.tensors[0].values():
            layer[0] = 7  # or loading this kernel would wait for the GPU
        torch.cuda._sleep(1_000_000_000)
        for layer in ctx.tensors[0].values():
            layer[1:5] = 7
        _, params = ctx.scheduler.finished(prefill, ctx.blocks["prefill"])
        ctx.step()

    gen.admit(request("decode", 64, params), [5, 6, 7, 8])

    assert gen.run() == [("decode", True)]
    assert (gen.read()[:, :, gen.slots([5, 6, 7, 8])] == 7).all()
