"""Reuse of part of a block. Blocks hold 4 tokens; test_manager_model.py checks their contents."""

import pytest

from kvrelay.builtin.cache.ops import Copy
from tests.builtin.cache.managers import manager_of, prompt, serve


@pytest.fixture
def manager():
    return manager_of(enable_partial_reuse=True)


@pytest.mark.parametrize(
    ("later", "cached"),
    [
        (prompt(0, 20), 11),  # continues the partly filled block
        (prompt(0, 11), 10),  # the last token is always computed
        ([*prompt(0, 9), 99, 99], 9),
        ([*prompt(0, 6), *[99] * 9], 6),  # parts from it inside a full block
        ([0, 99], 1),
        ([*prompt(0, 4), 99, 5, 6, 7, 8], 4),
    ],
)
def test_a_prompt_reuses_up_to_the_token_that_differs(manager, later, cached):
    serve(manager, prompt(0, 11))
    assert serve(manager, later) == cached
    assert serve(manager, prompt(0, 12)) == 11, "the block that was copied is still there"


def test_it_is_off_by_default():
    serve(manager := manager_of(), prompt(0, 11))
    assert (manager.counts().cached, serve(manager, prompt(0, 20))) == (2, 8)


def test_the_best_of_many_blocks_is_copied(manager):
    for other in [1, 1, 1], [1, 2, 1], [1, 2, 3], [1, 3, 3], [2]:
        serve(manager, other)
    manager.take_ops()
    allocation = manager.reserve([1, 2, 3, 4, 5], None)
    (copy,) = manager.take_ops()
    assert (allocation.num_cached, type(copy)) == (3, Copy)
    assert copy.targets == allocation.tables[0].blocks[:1] != copy.sources
    manager.free(allocation)


@pytest.mark.parametrize("length", [3, 7])
def test_salts_are_kept_apart(manager, length):
    salts = [None, "", "a"]
    assert [serve(manager, prompt(0, length), salt) for salt in salts] == [0, 0, 0]
    assert [serve(manager, prompt(0, 9), salt) for salt in salts] == [length] * 3


def test_nothing_is_remembered_of_what_was_evicted_or_reset(manager):
    for first in range(0, 1000, 10):
        serve(manager, prompt(first, 6))
    assert len(manager.partial._blocks) == manager.counts().cached <= 16
    running = manager.reserve(prompt(0, 3), None)
    manager.advance(running, prompt(0, 3), 3)
    manager.reset()
    manager.free(running)
    assert (len(manager.partial._blocks), serve(manager, prompt(0, 3))) == (0, 0)
