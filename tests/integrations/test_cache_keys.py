"""From vLLM's KV events to a coordinator's index."""

import pytest

from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.hashing import block_keys, media_token, routing_salt
from kvrelay.node.cache_keys import CacheKeys

TOKENS = list(range(12))


def event(kind, **fields):
    return type(kind, (), {"group_idx": 0} | fields)()


def stored(first, stop, names_from=2**63, **fields):
    usual = {
        "block_hashes": [names_from + n for n in range(first, stop)],
        "parent_block_hash": names_from + first - 1 if first else None,
        "token_ids": TOKENS[4 * first : 4 * stop],
        "lora_name": None,
        "extra_keys": None,
    }
    return event("BlockStored", **usual | fields)


def removed(block, **fields):
    return event("BlockRemoved", block_hashes=[2**63 + block], **fields)


def follow(*steps):
    """The keys after these steps, which a snapshot and a reader of the changes must agree on."""
    cache, index = CacheKeys(4, reuses=True, group=0), BlockIndex(Directory())
    index.restart(4)
    for events, adapters in steps:
        for change in cache.follow(events, adapters):
            index.apply(change)
    assert set(cache.snapshot().device) == index.keys
    return index.keys


def keys(blocks, salt=None, tokens=TOKENS):
    return set(block_keys(tokens, salt, 4)[:blocks])


def test_a_key_stays_while_any_block_has_it():
    """SGLang names a block by its salt too, which the keys leave out."""
    twice = [stored(0, 1), stored(0, 1, names_from=5)]
    assert follow(([*twice, removed(0)], {})) == keys(1)
    assert not follow(([*twice, removed(0), event("BlockRemoved", block_hashes=[5])], {}))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([stored(0, 1), stored(1, 3)], keys(3)),
        ([stored(0, 2, extra_keys=[["salt"], None]), stored(2, 3)], keys(3, "salt")),
        ([stored(0, 3), removed(2)], keys(2)),
        ([stored(0, 3), stored(2, 3), removed(2)], keys(3)),  # a second copy is still there
        ([stored(0, 3), removed(7)], keys(3)),
        ([stored(0, 3), event("AllBlocksCleared")], set()),
        ([stored(1, 3)], set()),
        ([stored(0, 3), removed(2), removed(1), stored(1, 2)], keys(2)),
        ([stored(0, 1, token_ids=[0, 1, 2, -1])], set()),
        ([stored(0, 1, token_ids=[0, 1])], set()),  # a part of a block
        ([stored(0, 3, group_idx=0), removed(0, group_idx=1)], keys(3)),  # out of a window
        ([stored(0, 3, group_idx=1)], set()),
        (
            [stored(0, 2, lora_name="sql", extra_keys=[["sql", "salt"], ["sql"]])],
            keys(2, routing_salt("salt", "sql")),
        ),
        (
            [stored(0, 3, extra_keys=[None, [("image", 1)], [("image", -3)]])],
            keys(3, tokens=[*TOKENS[:5], media_token("image"), *TOKENS[6:]]),
        ),
        ([stored(0, 1, extra_keys=[[b"embeddings"]]), stored(1, 2)], set()),
    ],
)
def test_our_keys_are_derived_from_the_tokens(events, expected):
    assert follow((events, {})) == expected
    assert follow(*(([each], {}) for each in events)) == expected


def test_the_blocks_of_an_adapter_that_has_other_weights_leave_the_index():
    both = [stored(0, 2), stored(0, 3, names_from=0, lora_name="sql", extra_keys=[["sql"]] * 3)]
    own = keys(3, routing_salt(None, "sql"))
    assert follow((both, {"sql": "1"}), ([], {"sql": "1", "new": "1"})) == keys(2) | own
    assert follow((both, {"sql": "1"}), ([], {"sql": "2"})) == keys(2)
