import pytest

from kvrelay.core.hashing import block_digests, block_keys, root_digest, v1_block_hashes
from tests.builtin.cache.managers import manager_of, prompt, serve

ROUTER_HASHES = {
    "v1_block_key": lambda tokens, salt: v1_block_hashes(
        [tokens[start : start + 4] for start in range(0, len(tokens), 4)], salt
    ),
    "v2_sha256": lambda tokens, salt: [
        d.hex() for d in block_digests(root_digest(salt), tokens, 4)
    ],
    "v2_sha256_64": lambda tokens, salt: block_keys(tokens, salt, 4),
}


async def poll(client):
    return await (await client.post("/kv_cache_events")).json()


def of_type(events, kind):
    return [event["data"] for event in events if event["data"]["type"] == kind]


async def test_events_have_tensorrt_llms_shape_and_are_given_once(serve_events):
    manager = manager_of(blocks=2, host_blocks=1)
    client = await serve_events(manager, event_buffer_max_size=16)
    serve(manager, [1, 2, 3, 4, 5]), serve(manager, [0] * 7, reuse=False)
    manager.reset()
    block_hash = 924206229973855
    block = {
        "type": "stored_block",
        "block_hash": block_hash,
        "tokens": [
            {"type": "unique_token", "token_id": n, "token_extra_id": 0} for n in (1, 2, 3, 4)
        ],
        "cache_salt": None,
        "cache_level": 0,
        "priority": 35,
        "mm_keys": [],
    }
    level = {"type": "event_diff", "old_value": 0, "new_value": 1}
    expected = [
        {"type": "created", "num_blocks_per_cache_level": [2, 1]},
        {"type": "stored", "parent_hash": None, "blocks": [block]},
        {"type": "updated", "block_hash": block_hash, "cache_level": level, "priority": None},
        {"type": "removed", "block_hashes": [block_hash]},
    ]
    assert await poll(client) == [
        {"event_id": n, "data": data, "window_size": 4096, "hash_algo": "v1_block_key"}
        | {"attention_dp_rank": 0}
        for n, data in enumerate(expected)
    ]
    assert await poll(client) == []


@pytest.mark.parametrize("algorithm", ROUTER_HASHES)
@pytest.mark.parametrize("window", [None, 2])
async def test_salted_events_outlive_their_request_and_blocks(serve_events, algorithm, window):
    manager = manager_of(blocks=3 if window else 8, windows=(window,), chunk=4)
    client = await serve_events(
        manager, event_buffer_max_size=1000, kv_cache_event_hash_algo=algorithm
    )
    salts = [None, "", "a\0b", "租户"]
    for salt in salts:
        serve(manager, tokens := prompt(0, 32), salt, chunk=4)
        tokens.clear()
    serve(manager, prompt(0, 32), chunk=4, reuse=False)

    events = await poll(client)
    chains = [ROUTER_HASHES[algorithm](prompt(0, 32), salt) for salt in salts]
    parents = {b: a for chain in chains for a, b in zip([None, *chain], chain, strict=False)}
    stored = of_type(events, "stored")
    assert all(data["parent_hash"] == parents[data["blocks"][0]["block_hash"]] for data in stored)
    blocks = [block for data in stored for block in data["blocks"]]
    assert [(b["block_hash"], b["cache_salt"]) for b in blocks] == [
        (block_hash, salt)
        for chain, salt in zip(chains, salts, strict=True)
        for block_hash in chain
    ]
    assert [token["token_id"] for b in blocks for token in b["tokens"]] == prompt(0, 32) * 4
    removed = [h for data in of_type(events, "removed") for h in data["block_hashes"]]
    assert sorted(removed) == sorted(parents)


async def test_an_overflow_drops_the_oldest(serve_events):
    manager = manager_of()
    client = await serve_events(manager, event_buffer_max_size=2)
    for first in range(4):
        serve(manager, prompt(first, 5))
    assert [event["event_id"] for event in await poll(client)] == [3, 4]
