import gc
import threading

import pytest

from kvrelay.builtin.cache.manager import BlockCounts
from kvrelay.builtin.cache.ops import Copy, Offload, Poison
from kvrelay.core.layout import BlockTable
from tests.builtin.cache.managers import manager_of, prompt, serve


def test_reuses_the_full_blocks_of_a_shared_prefix():
    manager = manager_of()
    assert serve(manager, prompt(0, 14)) == 0
    assert serve(manager, prompt(0, 14)) == 12
    assert serve(manager, prompt(0, 9) + prompt(100, 5)) == 8


def test_a_prompt_that_is_cached_whole_computes_its_last_token_in_a_copy():
    manager = manager_of()
    serve(manager, prompt(0, 8))
    allocation = manager.reserve(prompt(0, 8), None)
    assert (allocation.num_cached, allocation.tables) == (7, [BlockTable([0, 2])])
    assert manager.take_ops() == [Copy(0, [1], [2])]
    manager.free(allocation)


def test_a_prompt_as_long_as_the_pool_runs_again():
    manager = manager_of(blocks=2)
    assert [serve(manager, prompt(0, 8)) for _ in range(2)] == [0, 0]
    assert manager.max_tokens == 8


def test_evicts_the_least_recently_used_tail_first():
    manager = manager_of(blocks=7)
    old, new = prompt(0, 13), prompt(100, 13)
    serve(manager, new), serve(manager, old), serve(manager, new)
    serve(manager, prompt(200, 8))
    assert (serve(manager, new[:9]), serve(manager, old[:9])) == (8, 4)


def test_no_two_salts_share_a_block():
    manager, salts = manager_of(64), [None, "", "\0", "a", "a\0", "a\0b", "é", "e\u0301"]
    assert [serve(manager, prompt(0, 9), salt) for salt in salts] == [0] * len(salts)
    assert [serve(manager, prompt(0, 9), salt) for salt in salts] == [8] * len(salts)


def test_a_sequence_without_reuse_neither_looks_up_nor_stores():
    manager = manager_of()
    manager.log.listeners.append((changes := []).append)
    serve(manager, prompt(0, 9))
    assert serve(manager, prompt(0, 17), reuse=False) == 0
    assert (manager.counts().cached, len(changes)) == (2, 1)


def test_a_block_is_published_only_once_computed_or_committed():
    manager, tokens = manager_of(), prompt(0, 13)
    manager.free(manager.reserve_incoming(tokens, None))
    half_done = manager.reserve(tokens, None)
    assert half_done.num_cached == 0
    manager.advance(half_done, tokens, 7)
    manager.free(half_done)
    assert serve(manager, tokens) == 4


def test_held_blocks_are_never_evicted():
    manager, tokens = manager_of(blocks=4), prompt(0, 12)
    leased = manager.reserve(tokens, None)
    manager.advance(leased, tokens, 12)
    manager.hold(leased)
    assert manager.reserve(prompt(100, 5), None) is None
    assert manager.counts() == BlockCounts(total=4, free=1, cached=0, active=0, held=3)
    manager.free(leased), manager.free(leased)
    assert manager.counts() == BlockCounts(total=4, free=1, cached=3, active=0, held=0)


@pytest.mark.parametrize(
    ("length", "resample", "start", "blocks"),
    [(14, False, 8, 2), (8, False, 8, 0), (8, True, 4, 1)],
)
def test_a_transfer_brings_only_what_is_lacking(length, resample, start, blocks):
    manager = manager_of()
    serve(manager, prompt(0, 9))
    allocation = manager.reserve_incoming(prompt(0, length), None, resample=resample)
    (missing,) = allocation.missing
    assert (missing.start, len(missing.blocks), allocation.num_cached) == (start, blocks, start)
    manager.free(allocation)


def test_a_transfer_waits_for_the_ops_on_its_blocks():
    manager = manager_of(blocks=2, host_blocks=2, poison_freed_blocks=True)
    serve(manager, prompt(0, 8))
    allocation = manager.reserve_incoming(prompt(100, 7), None)
    manager.ops_done()  # of a step that began earlier
    assert [type(op) for op in manager.take_ops()] == [Offload, Poison]
    assert not manager.is_ready(allocation)
    manager.ops_done()
    assert manager.is_ready(allocation)
    manager.free(allocation)


def test_evicted_blocks_come_back_from_the_host():
    manager = manager_of(blocks=4, host_blocks=8)
    serve(manager, prompt(0, 13)), serve(manager, prompt(100, 16))
    assert serve(manager, prompt(0, 13)) == 12


def test_a_window_keeps_and_receives_only_its_own_blocks():
    manager, tokens = manager_of(blocks=6, windows=(8,), chunk=4), prompt(0, 402)
    assert serve(manager, tokens, chunk=4) == 0
    assert serve(manager, tokens, chunk=4) == 400
    incoming = manager.reserve_incoming(prompt(1, 402), None)
    assert [(t.start, len(t.blocks)) for t in incoming.missing] == [(394, 3)]
    manager.free(incoming)


def test_a_reserved_prefill_cannot_be_starved_by_one_that_shares_its_window():
    manager, tokens = manager_of(blocks=5, windows=(8,), chunk=4), prompt(0, 40)
    long = manager.reserve(tokens, None)
    manager.advance(long, tokens, 4), manager.advance(long, tokens, 8)
    assert manager.reserve(tokens[:9], None) is None
    for computed in range(12, 41, 4):
        manager.advance(long, tokens, computed)
    manager.free(long)


def test_a_window_that_was_received_is_reused_only_from_its_own_start():
    manager, tokens = manager_of(windows=(8,)), prompt(0, 23)
    lacking = []
    for length in (22, 22, 21):
        allocation = manager.reserve_incoming(tokens[:length], None)
        lacking.append(allocation.missing[0].start)
        manager.advance(allocation, tokens, length)
        manager.free(allocation)
    assert lacking == [14, 20, 13]


def test_reset_forgets_all_and_spares_running_sequences():
    manager, tokens = manager_of(), prompt(0, 17)
    serve(manager, tokens[:9]), serve(manager, prompt(100, 9))
    running = manager.reserve(tokens, None)
    manager.reset()
    assert manager.counts() == BlockCounts(total=16, free=11, cached=0, active=5, held=0)
    manager.advance(running, tokens, 17)
    manager.free(running)
    assert manager.counts().free == 16


def test_a_sequence_collected_on_another_thread_returns_its_blocks(caplog):
    manager = manager_of()
    cycle = [manager.reserve_incoming(prompt(0, 9), None)]
    cycle.append(cycle)
    gc.disable()
    del cycle
    collector = threading.Thread(target=gc.collect)
    collector.start(), collector.join()
    gc.enable()
    assert manager.counts() == BlockCounts(total=16, free=16, cached=0, active=0, held=0)
    assert "BlockManager.free()" in caplog.text


def test_a_prefix_that_moved_away_is_evicted_first_but_not_the_part_that_others_share():
    manager, system = manager_of(blocks=8), prompt(0, 8)
    older, moved = system + prompt(100, 8), system + prompt(200, 8)
    serve(manager, older), serve(manager, moved)
    manager.demote(moved, None)
    serve(manager, prompt(300, 16))
    lent = [manager.reserve_to_lend([*tokens, 0], None).num_cached for tokens in (older, moved)]
    assert lent == [16, 8]
