from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay.core.errors import ConfigError
from kvrelay.kernels import page_table
from kvrelay.kernels.page_table import NO_PAGE, expand

UNTOUCHED = 12345
PAGES_PER_BLOCK = 6
WAYS = {"torch": None, "mapped": "0", "staged": "1", "auto": "auto"}


@pytest.fixture(
    params=[pytest.param(way, marks=[pytest.mark.gpu] if WAYS[way] else []) for way in WAYS]
)
def tables(request, monkeypatch):
    """A table of blocks, some of them invalid, and the offsets to expand it into."""
    choice = WAYS[request.param]
    monkeypatch.setenv("KVRELAY_DEVICE_PAGE_TABLE", choice or "auto")
    monkeypatch.setenv("KVRELAY_DEBUG", "1")
    seeded = torch.Generator().manual_seed(0)
    blocks = torch.randint(-20, 100, (8, 200), generator=seeded, dtype=torch.int32)
    offsets = torch.full((9, 2, 210), UNTOUCHED, dtype=torch.int32)
    return (blocks.pin_memory(), offsets.cuda()) if choice else (blocks, offsets)


def indices(rows):
    return torch.tensor(rows, dtype=torch.int32)


def expected_after(offsets, blocks, rows, width):
    expected = offsets.tolist()
    for planes, row in zip(expected, rows, strict=False):
        for part, plane in enumerate(planes):
            plane[:width] = [
                NO_PAGE if block < 0 else block * PAGES_PER_BLOCK + part
                for block in blocks[row, :width].tolist()
            ]
    return expected


def test_a_new_thread_can_expand_onto_any_gpu_and_keeps_its_own_device(tables):
    blocks, offsets = tables
    if offsets.is_cuda:  # the last is not a new thread's current one, if there are several
        offsets = offsets.to(f"cuda:{torch.cuda.device_count() - 1}")
    expected = expected_after(offsets, blocks, [3, 1], 50)

    def run():
        expand(blocks, indices([3, 1]), offsets, width=50, pages_per_block=PAGES_PER_BLOCK)
        return torch.cuda.current_device() if offsets.is_cuda else 0

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run).result() == 0
    assert offsets.tolist() == expected


def test_reordered_and_shrinking_batches_leave_the_rest_untouched(tables):
    blocks, offsets = tables
    for rows, width in [
        ([0, 1, 2, 3, 4, 5], 200),
        ([7, 2, 5, 2], 129),
        ([6], 1),
        ([], 200),
        ([3], 0),
    ]:
        expected = expected_after(offsets, blocks, rows, width)
        expand(blocks, indices(rows), offsets, width=width, pages_per_block=PAGES_PER_BLOCK)
        assert offsets.tolist() == expected
    assert (offsets == NO_PAGE).any()
    assert (offsets[6:] == UNTOUCHED).all()


def test_the_source_may_change_as_soon_as_the_call_returns(tables):
    blocks, offsets = tables
    rows = indices([4, 0, 7])
    expand(blocks, rows, offsets.clone(), width=200, pages_per_block=PAGES_PER_BLOCK)  # compiles
    expected = expected_after(offsets, blocks, rows.tolist(), 200)
    if offsets.is_cuda:
        torch.cuda._sleep(100_000_000)  # so the kernel cannot have run by luck
    expand(blocks, rows, offsets, width=200, pages_per_block=PAGES_PER_BLOCK)
    blocks.fill_(1)
    rows.zero_()
    assert offsets.tolist() == expected


@pytest.mark.parametrize(
    ("name", "spoil", "complaint"),
    [
        ("blocks", lambda t: t.long(), "blocks must be int32"),
        ("rows", lambda t: t.long(), "rows must be int32"),
        ("offsets", lambda t: t.float(), "offsets must be int32"),
        ("blocks", lambda t: t[0], "blocks must have 2 dimensions"),
        ("blocks", lambda t: t[:, ::2], "blocks must be contiguous"),
        ("offsets", lambda t: t.transpose(0, 1), "offsets must be contiguous"),
        ("offsets", lambda t: t[:1], "cannot hold 2 rows"),
        ("offsets", lambda t: t[:, :1].contiguous(), "cannot hold 2 rows"),
        ("width", lambda _: 201, "outside the tables"),
        ("rows", lambda t: t + 7, "rows must be below 8"),
        ("rows", lambda t: t - 1, "not negative"),
    ],
)
def test_every_call_is_checked(tables, name, spoil, complaint):
    blocks, offsets = tables
    arguments = {"blocks": blocks, "rows": indices([0, 1]), "offsets": offsets, "width": 4}
    expand(**arguments, pages_per_block=2)
    with pytest.raises((TypeError, ValueError, IndexError), match=complaint):
        expand(**{**arguments, name: spoil(arguments[name])}, pages_per_block=2)


def test_another_override_is_an_error(monkeypatch):
    monkeypatch.setenv("KVRELAY_DEVICE_PAGE_TABLE", "yes")
    with pytest.raises(ConfigError, match="'yes': it must be auto, 0 or 1"):
        page_table.reads_host_memory(torch.device("cpu"))


@pytest.mark.gpu
def test_debugging_finds_memory_that_the_gpu_cannot_address(monkeypatch):
    pageable = torch.full((1, 4), 3, dtype=torch.int32)
    offsets = torch.zeros((1, 2, 4), dtype=torch.int32, device="cuda")
    monkeypatch.setenv("KVRELAY_DEBUG", "1")
    monkeypatch.setenv("KVRELAY_DEVICE_PAGE_TABLE", "0")
    with pytest.raises(ValueError, match="cannot address"):
        expand(pageable, indices([0]), offsets, width=4, pages_per_block=2)
    monkeypatch.setenv("KVRELAY_DEVICE_PAGE_TABLE", "1")
    expand(pageable, indices([0]), offsets, width=4, pages_per_block=2)
    assert offsets.tolist() == [[[6] * 4, [7] * 4]]


@pytest.mark.gpu
def test_confidential_compute_selects_staging(monkeypatch):
    monkeypatch.delenv("KVRELAY_DEVICE_PAGE_TABLE", raising=False)
    monkeypatch.setattr(page_table, "_maps_host_memory", page_table._maps_host_memory.__wrapped__)
    for confidential in (True, False):
        monkeypatch.setattr(page_table, "_confidential_compute", lambda on=confidential: on)
        assert page_table.reads_host_memory(torch.device("cuda", 0)) is not confidential
