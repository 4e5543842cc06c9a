"""A client or another project's router may write `kv_transfer_params`."""

import pytest

from kvrelay.core.transfer_params import TransferParams, read_params


@pytest.mark.parametrize("truth", [True, 1, "true"])
def test_a_flag_is_read_as_routers_spell_it(truth):
    assert read_params({"do_remote_decode": truth}) == {"do_remote_decode": True}


@pytest.mark.parametrize("name", sorted(TransferParams.__optional_keys__ - {"bookmarks", "shared"}))
@pytest.mark.parametrize("junk", [None, [[]], 1.5, {"ticket": "\ud800", "pull_ms": "x"}])
def test_an_invalid_one_is_left_out_and_spoils_no_other(name, junk):
    assert read_params({name: junk, "shared": True, "unknown": 1}) == {"shared": True}


@pytest.mark.parametrize("given", [None, [], "shared", {"shared": "\ud800"}])
def test_nothing_raises(given):
    assert read_params(given) == {}
