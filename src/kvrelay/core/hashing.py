"""Block hashes, shared by the workers that store blocks and the router that looks for them."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from zlib import crc32

# Raise this whenever a block's key changes, so that a router can tell that it differs.
HASH_VERSION = 1

assert sys.byteorder == "little", "tokens are hashed as they lie in memory"
_TOKEN_BYTES = 4


def root_digest(salt: str | None) -> bytes:
    """The parent of a sequence's first block. No two salts share one, absent and empty included."""
    if salt is None:
        return sha256(b"\x00").digest()
    text = salt.encode()
    return sha256(b"\x02" + len(text).to_bytes(8, "little") + text).digest()


def block_digests(parent: bytes, tokens: Sequence[int], tokens_per_block: int) -> list[bytes]:
    """The SHA-256 chain over the full blocks of `tokens`, which follow the block `parent`."""
    data, step = array("I", tokens).tobytes(), tokens_per_block * _TOKEN_BYTES
    return [
        parent := sha256(parent + data[end - step : end]).digest()
        for end in range(step, len(data) + 1, step)
    ]


def key_of(digest: bytes) -> int:
    """A block's name in events and in the router, where a collision costs only a poor route."""
    return int.from_bytes(digest[:8], "big")


def block_keys(tokens: Sequence[int], salt: str | None, tokens_per_block: int) -> list[int]:
    return list(map(key_of, block_digests(root_digest(salt), tokens, tokens_per_block)))


def prompt_digest(tokens: Sequence[int], salt: str | None) -> bytes:
    """The identity of a whole prompt, whatever the block size."""
    return sha256(root_digest(salt) + array("I", tokens).tobytes()).digest()


def routing_salt(salt: str | None, adapter: str | None) -> str | None:
    """An adapter sets blocks apart as a salt does. Its engine refuses a salt with a NUL."""
    return f"{adapter}\0{salt or ''}" if adapter else salt


def media_token(identifier: str) -> int:
    """Takes the place of an image's first token, as all images have the same tokens."""
    return crc32(identifier.rpartition(":")[2].encode())  # an adapter's name may come first


# TensorRT-LLM's v1_block_key, which only its event format uses.
_U32, _U64 = 2**32 - 1, 2**64 - 1
_GOLDEN, _MIX_A, _MIX_B, _MIX_32 = 0x9E3779B9, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x045D9F3B


def v1_block_hashes(
    blocks: Iterable[Sequence[int]], salt: str | None, parent: int = 0
) -> list[int]:
    """The v1 chain over `blocks`, which follow the block `parent`, or 0 for none."""
    hashes = []
    for tokens in blocks:
        terms = list(map(_narrow_term, tokens))
        if parent == 0 and salt is not None:
            terms.insert(
                0, _wide_term(int.from_bytes(sha256(salt.encode()).digest()[:8], "little"))
            )
        state = len(tokens) ^ (parent * _MIX_A & _U64)
        for term in terms:
            state ^= (term + (state << 6) + (state >> 2)) & _U64
        hashes.append(parent := state)
    return hashes


def _narrow_term(x: int) -> int:
    x = (x ^ x >> 16) * _MIX_32 & _U32
    x = (x ^ x >> 16) * _MIX_32 & _U32
    return ((x ^ x >> 16) + _GOLDEN) & _U32


def _wide_term(x: int) -> int:
    x = (x ^ x >> 30) * _MIX_A & _U64
    x = (x ^ x >> 27) * _MIX_B & _U64
    return ((x ^ x >> 31) + _GOLDEN) & _U64
