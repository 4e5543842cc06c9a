from collections import Counter

import pytest

from kvrelay.core.errors import ConfigError
from kvrelay.testing.chaos.schedule import KINDS, ORDEALS, OUTAGES, make_schedule, select_kinds


def test_a_seed_stands_for_one_schedule():
    assert make_schedule(7, 200, 0.2, KINDS) == make_schedule(7, 200, 0.2, KINDS)
    assert make_schedule(7, 200, 0.2, KINDS) != make_schedule(8, 200, 0.2, KINDS)


def test_the_traffic_has_crowds_with_a_cold_prefix_and_conversations_and_salts():
    requests = [request for request, _ in make_schedule(7, 300, 0, KINDS)]
    crowds = [requests[r.number : r.number + r.together] for r in requests if r.together > 1]
    for crowd in crowds:
        assert len({(r.salt, r.messages[0][:100]) for r in crowd}) == 1
        assert len({r.messages for r in crowd}) == len(crowd)
        assert crowd[0].salt not in {r.salt for r in requests[: crowd[0].number]}
    turns = [(requests[r.follows], r) for r in requests if r.follows is not None]
    for last, turn in turns:
        assert (last.salt, last.messages) == (turn.salt, turn.messages[:-1])
    assert min(len(crowds), len(turns), sum(r.salt is None for r in requests)) > 5


def test_every_kind_comes_equally_often_and_half_of_it_in_mid_transfer():
    dealt = dict.fromkeys(KINDS, 10) | dict.fromkeys(ORDEALS, 5)  # which wait for no transfer
    faults = [fault for _, fault in make_schedule(0, 10 * sum(dealt.values()), 0.1, KINDS) if fault]
    assert Counter(fault.kind for fault in faults) == dealt
    assert Counter(fault.kind for fault in faults if fault.mid_transfer) == dict.fromkeys(KINDS, 5)


@pytest.mark.parametrize(
    ("patterns", "kinds"),
    [
        (["ctx.send:drop"], ["ctx.send:drop"]),
        (
            ["kill", "client"],
            [
                "client:disconnect",
                "ctx:kill",
                "gen:kill",
                "coordinator:kill",
                "lender:kill",
                "stream:kill",
            ],
        ),
        (["gen.*:error"], ["gen.pull:error", "gen.decode:error"]),
    ],
)
def test_kinds_are_named_whole_by_half_or_by_wildcard(patterns, kinds):
    assert select_kinds(patterns, outages=True) == kinds


def test_anothers_processes_are_never_signalled():
    assert not set(select_kinds([], outages=False)) & {
        *OUTAGES,
        *ORDEALS,
        "gen:leave",
        "load:starve",
    }
    with pytest.raises(ConfigError, match="must start the cluster"):
        select_kinds(["kill"], outages=False)
