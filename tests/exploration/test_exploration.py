"""The protocol in every order of events, for small bounds. `scripts/soak` has larger ones."""

import logging

import pytest

from tests.exploration.random_runs import simulate
from tests.exploration.scenarios import LINKS, QUICK, SCENARIOS
from tests.exploration.search import Search

# TCP allows no order of events that RDMA does not, so one scenario is enough for it here.
CASES = [(n, link) for n in SCENARIOS for link in LINKS if link != "tcp" or n == "one transfer"]


@pytest.fixture(autouse=True)
def no_logs(caplog):
    caplog.set_level(logging.CRITICAL, "kvrelay")


@pytest.mark.parametrize(("name", "link"), CASES)
def test_every_order_of_events_keeps_the_rules(name, link):
    assert Search(f"{name}, {link}", SCENARIOS[name], link).run(QUICK[name]) > 1


def test_random_runs_keep_the_rules():
    counts = simulate(range(20))
    assert counts["faults"] > 0
    assert 0 < counts["collected"] < counts["hand-offs"]
