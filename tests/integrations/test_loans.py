"""The connector's loans of cached prefixes, under a stand-in for vLLM's engine loop."""

from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from kvrelay.core.config import load_config
from kvrelay.core.handoff import Loan
from kvrelay.core.ticket import Ticket
from kvrelay.integrations.vllm.scheduler.side import SchedulerSide
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.node.orders import Abandon, Announce, Expect, Fetch, Finish, Offer
from tests.integrations.engines import request

LOAN = msgspec.to_builtins(Loan(Ticket("t", "e", "127.0.0.1", 1, 1000), 32))
HIT = SimpleNamespace(blocks=(["a", "b"],), get_block_ids=lambda: ([4, 5],))


@pytest.fixture
def side():
    config = load_config(None, {}).section("ctx")
    settings = Settings(roles=("ctx", "gen"), config=config, lends=True, borrows=True)
    side = SchedulerSide(settings, lambda: False)
    pool = Mock(num_gpu_blocks=9, get_num_free_blocks=lambda: 0, cached_block_hash_to_block={})
    side.bind(Mock(block_pool=pool, get_computed_blocks=lambda _: (HIT, 32, 0)))
    side.offers.blank_ticket = Ticket("blank", "e", "127.0.0.1", 1, 1000)
    return side


def orders(side, scheduled=()):
    return [type(order) for order in side.step(dict.fromkeys(scheduled, 1)).orders]


def test_cached_blocks_are_lent_only_once_no_step_can_be_writing_them(side):
    pool = side.offers.kv_cache_manager.block_pool
    side.arrive(asking := request("r", 40, {"lend_prefix": True}))
    assert (side.tokens_to_load(asking, 32), orders(side)) == (None, [Offer, Announce])
    assert not pool.touch.called
    assert side.finished(asking, ([],)) == (True, None)
    assert orders(side) == []
    side.returned = 1
    assert orders(side) == [Finish]
    assert not pool.free_blocks.called
    side.settled(["r"], {})
    assert list(pool.free_blocks.call_args.args[0]) == pool.touch.call_args.args[0][::-1]


def test_a_loan_whose_blocks_were_evicted_is_withdrawn(side):
    side.arrive(asking := request("r", 40, {"lend_prefix": True}))
    side.offers.kv_cache_manager.get_computed_blocks = lambda _: (HIT, 16, 0)
    assert side.finished(asking, ([],)) == (False, None)
    assert orders(side) == [Offer, Announce, Abandon]


def test_an_idle_engine_with_no_room_gives_its_loan_up(side):
    side.arrive(waiting := request("r", 40, {"do_remote_decode": True, "loan": LOAN}))
    assert (side.tokens_to_load(waiting, 0), orders(side, ["another"])) == (32, [Expect])
    assert orders(side) == [Abandon]
    assert side.tokens_to_load(waiting, 0) == 0


def test_a_prompt_waits_for_anothers_pull_of_its_prefix(side):
    first, second = (request(key, 40, {"do_remote_decode": True, "loan": LOAN}) for key in "12")
    side.arrive(first), side.arrive(second)
    side.allocated(first, HIT, side.tokens_to_load(first, 0))
    assert (side.tokens_to_load(second, 0), orders(side)) == (None, [Expect, Expect, Fetch])
    side.settled(["1"], {})
    assert side.tokens_to_load(second, 32) == 0
