"""A prefix is pulled only where that is quicker than computing it."""

import pytest
from msgspec.structs import replace

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.links import PullCosts
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import Router
from kvrelay.core.costs import USUAL_COSTS
from kvrelay.core.events import Load

BLOCK, PER_TOKEN, DELAY = 16, 20e-6, 0.03  # so 1,500 tokens take as long as the delay


class Pair:
    def __init__(self, **costs):
        self.router = Router("kv_cache_aware", "ctx")
        self.borrower, self.lender = Candidate("borrower"), Candidate("lender")
        self.borrower.pull_costs = PullCosts(DELAY, **costs)
        self.borrower.workload.costs = replace(
            USUAL_COSTS, per_prompt_token=PER_TOKEN, per_token_pair=0
        )

    def route(self, lacking, now=0, held=0):
        """The borrower has `held` tokens of the prompt, and the lender `lacking` more."""
        prompt = Prompt(list(range(held + lacking + 1)))
        for worker, tokens in (self.borrower, held), (self.lender, held + lacking):
            worker.index.restart(BLOCK)
            worker.index.store(prompt.keys(BLOCK)[: tokens // BLOCK])
        route = self.router.pick([self.borrower], prompt, now, [self.lender])
        route.finish(now, ok=False)
        return route

    def pulls(self, *args, **kwargs):
        return self.route(*args, **kwargs).pull is not None


def test_a_prefix_must_be_long_enough_to_win_the_delay_back():
    assert [Pair().pulls(tokens) for tokens in (16, 512, 1600, 1760)] == [False] * 3 + [True]


def test_late_tokens_of_a_long_prompt_are_dearer_to_compute():
    pair = Pair()
    pair.borrower.workload.costs = USUAL_COSTS
    assert [pair.pulls(512, held=held) for held in (2000, 30_000)] == [False, True]


def test_the_steps_that_a_pull_saves_count():
    pair = Pair()
    pair.borrower.workload.step_tokens = 64
    assert pair.pulls(512)


def test_the_delay_is_no_loss_behind_a_queue_but_a_slow_copy_is():
    pair = Pair()
    pair.borrower.report(Load(1, 4000))
    assert pair.pulls(512)
    pair.borrower.pull_costs.note_hand_off(8000, 8000 * 2 * PER_TOKEN)
    assert not pair.pulls(512)


@pytest.mark.parametrize(("slowness", "pulls"), [(0.5, True), (1.5, False)])
def test_hand_offs_tell_a_links_rate_before_any_pull(slowness, pulls):
    pair = Pair()
    pair.borrower.pull_costs.note_hand_off(8000, 8000 * slowness * PER_TOKEN)
    assert [pair.pulls(16_000, now) for now in (0, 3600)] == [pulls, pulls]


def test_short_hand_offs_do_not_make_a_quick_link_look_slow():
    pair = Pair()
    pair.borrower.pull_costs.note_hand_off(8000, 8000 * 0.01 * PER_TOKEN)
    for _ in range(50):
        pair.borrower.pull_costs.note_hand_off(8, 0.001)
    assert pair.pulls(16_000)


def test_a_link_slower_than_prefill_is_given_up_and_later_tried_again():
    pair = Pair()
    pair.route(4000).note_pull(4000, copying=20, delay=DELAY, now=0)
    assert [pair.pulls(4000, now) for now in (1, 900)] == [False, True]


def test_a_failed_pull_counts_as_slower_than_computing():
    pair = Pair()
    pair.route(4000).note_failed_pull(0)
    assert not pair.pulls(4000)


@pytest.mark.parametrize(("delay", "tokens", "pulls"), [(0.002, 512, True), (0.2, 4000, False)])
def test_the_delay_is_learnt_but_not_from_setting_the_link_up(delay, tokens, pulls):
    pair = Pair()
    route = pair.route(16_000)
    for seconds in 5, *[delay] * 5:
        route.note_pull(16_000, copying=0.001, delay=seconds, now=0)
    assert pair.pulls(tokens) == pulls


def test_a_wait_for_other_prompts_is_not_the_links_delay():
    pair = Pair()
    pair.borrower.report(Load(1, 100))
    route = pair.route(4000)
    for _ in range(5):
        route.note_pull(4000, copying=0.001, delay=1, now=0)
    pair.borrower.report(Load())
    assert pair.pulls(4000)


def test_always_pulls_whatever_it_costs():
    pair = Pair(are_ignored=True)
    pair.route(16).note_failed_pull(0)
    assert pair.pulls(16)


def test_a_slow_pull_does_not_make_prefill_look_slow():
    borrower = Candidate("borrower")
    borrower.begin("leg", 200, [], now=0)
    borrower.note_wait("leg", until=9)
    borrower.end("leg", [], now=10, ok=True)
    assert borrower.pace == 200
