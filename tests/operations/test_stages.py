"""A request's stages add up to its whole time, whatever workers report and wherever it ends."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.coordinator.observe.stages import StageClock, divide_attempt
from kvrelay.core.handoff import Timings

PHASES = "coordinator queue", "routing", "on ctx", "hand-off", "on gen", "decode"
MS = st.integers(0, 5000)
REPORTED = [name for name in Timings.__struct_fields__ if name.endswith("_ms")]


@given(
    steps=st.lists(st.tuples(MS, st.sampled_from([*PHASES, "failure"]))),
    last=MS,
    reported=st.fixed_dictionaries(dict.fromkeys(REPORTED, st.none() | MS)),
    overlapped=st.booleans(),
)
def test_the_stages_add_up(steps, last, reported, overlapped):
    clock, total = StageClock(0), sum(ms for ms, _ in steps) + last
    clock.overlapped = overlapped
    with patch("kvrelay.coordinator.observe.stages.monotonic", return_value=0) as now:
        for ms, step in steps:
            now.return_value += ms / 1000
            (clock.fail_attempt if step == "failure" else clock.enter)(step)
    stages = [stage.ms for stage in clock.stages(total, Timings(**reported))]
    assert sum(stages) == pytest.approx(total, abs=0.1)
    assert min(stages, default=0) >= 0


@pytest.mark.parametrize(
    ("spent", "timings", "overlapped", "stages"),
    [
        pytest.param(
            {"on ctx": 30, "hand-off": 1, "on gen": 2100},
            Timings(ctx_queue_ms=5, prefill_ms=20, transfer_ms=9, decode_ms=90),
            False,
            {
                "ctx queue": 5,
                "prefill": 20,
                "on ctx": 5,
                "hand-off": 2002,
                "transfer": 9,
                "decode": 90,
            },
            id="gen waits for a ctx that is slow to send",
        ),
        pytest.param(
            {"on ctx": 5, "hand-off": 1, "on gen": 100, "decode": 50},
            Timings(prefill_ms=96, transfer_ms=80, after_prefill_ms=4, decode_ms=49),
            True,
            {"prefill": 96, "hand-off": 6, "transfer": 4, "decode": 50},
            id="the transfer runs beside the prefill",
        ),
        pytest.param(
            {"on gen": 100},
            Timings(gen_queue_ms=10, prefill_ms=30, decode_ms=55),
            False,
            {"prefill": 30, "gen queue": 10, "on gen": 5, "decode": 55},
            id="gen does it all",
        ),
        pytest.param(
            {"on ctx": 20, "hand-off": 1, "on gen": 5000},
            Timings(prefill_ms=20),
            False,
            {"prefill": 20, "hand-off": 1, "on gen": 5000},
            id="gen has not said anything yet",
        ),
    ],
)
def test_what_workers_report_divides_the_phases(spent, timings, overlapped, stages):
    assert divide_attempt(spent, timings, overlapped) == stages
