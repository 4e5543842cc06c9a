"""KV moves between tensors laid out as vLLM lays them out on a GPU."""

import pytest
import torch

from kvrelay.core.layout import blocks_for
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

    gen.admit(request("decode", tokens, ctx.prefill(tokens, ours)), theirs, cached)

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
