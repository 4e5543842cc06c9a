from hashlib import sha256

from hypothesis import given
from hypothesis import strategies as st

from kvrelay.core.hashing import (
    block_digests,
    block_keys,
    prompt_digest,
    root_digest,
    v1_block_hashes,
)


def test_v2_hashes_are_tensorrt_llms():
    (digest,) = block_digests(root_digest(None), [1, 2, 3, 4], 4)
    assert digest.hex() == "e432228522a304ab556d66e6e40979ad05575f28b19b554264dd3c6277aaf073"
    assert block_keys(range(1, 11), None, 4) == [16443243144690205867, 8460888372051954880]


def test_v1_hashes_are_tensorrt_llms():
    first = 924206229973855
    assert v1_block_hashes([[1, 2, 3, 4], [5, 6]], None) == [first, 6875034662206558884]
    assert v1_block_hashes([[5, 6, 7, 8]], None, parent=first) == [2728178455351807326]
    assert v1_block_hashes([[1, 2, 3, 4]], "tenant-a") == [8961321873627678067]


def test_a_salt_enters_as_its_length_and_its_bytes():
    assert root_digest("é\0") == sha256(b"\x02\x03\0\0\0\0\0\0\0\xc3\xa9\0").digest()


@given(st.lists(st.none() | st.text("a\0 é\u0301", max_size=3), min_size=2, unique=True))
def test_no_two_salts_share_a_hash(salts):
    for hash_of in (
        lambda salt: block_keys([1, 2], salt, 2)[0],
        lambda salt: v1_block_hashes([[1, 2]], salt)[0],
        lambda salt: prompt_digest([1, 2], salt),
    ):
        assert len(set(map(hash_of, salts))) == len(salts)
