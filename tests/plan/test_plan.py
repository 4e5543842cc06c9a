import json
import random
import statistics
from pathlib import Path

import msgspec
import pytest

from kvrelay.cli import main
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.loadgen.request import TraceRequest
from kvrelay.plan.fit import Limits, PromptTime, StepTime, fit
from kvrelay.plan.profile import Profile
from kvrelay.plan.report import Plan
from kvrelay.plan.search import Search
from kvrelay.plan.simulation import Layout, Policies, simulate
from kvrelay.plan.traffic import TrafficSample, drawn_length, from_description

COSTS = Profile(
    pool_tokens=4096,
    max_batch_size=8,
    max_num_tokens=100,
    longest_prompt=1000,
    step=0.01,
    per_sequence=0,
    per_context_token=0,
    per_prompt_token=0.001,
    per_token_pair=0,
    request=0,
    hand_off=0,
    per_moved_token=0,
)
TRAFFIC = "--rate 8 --input-tokens 100 --output-tokens 20 --max-requests 40"


def costs(**changes):
    return msgspec.structs.replace(COSTS, **changes)


def served(requests, layout, **changes):
    """Each request's two times in ms, in the order in which they end."""
    traffic = TrafficSample(
        [TraceRequest(ms, size, ids, 16, output) for ms, size, output, ids in requests]
    )
    latencies = simulate(traffic, traffic.rate, layout, costs(**changes), Policies())
    return [(round(1000 * ttft, 3), round(1000 * tpot, 3)) for ttft, tpot, _ in latencies]


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    COSTS.save(tmp_path / "costs.json")

    def run(flags):
        with pytest.raises(SystemExit) as ended:
            main(["plan", "--ttft-ms=600", "--tpot-ms=15", *flags.split()])
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_a_prefill_slows_a_plain_workers_decodes_and_not_a_gens():
    requests = [(0, 50, 11, []), (85, 50, 1, [])]
    # The second waits 5 ms for a step to end, and adds its 50 ms to one of the first's ten gaps.
    assert served(requests, Layout(0, 1)) == [(65, 0), (60, 15)]
    link = {"hand_off": 0.002, "per_moved_token": 0.0001}
    assert served(requests, Layout(1, 1), **link) == [(67, 0), (67, 10)]


def test_the_longest_gap_is_the_step_that_had_a_prefill():
    requests = [TraceRequest(*r) for r in [(0, 50, [], 16, 11), (85, 50, [], 16, 3)]]
    traffic = TrafficSample(requests)

    def gaps(layout):
        served = simulate(traffic, traffic.rate, layout, costs(), Policies())
        return sorted(round(1000 * latency.gap) for latency in served)

    assert (gaps(Layout(0, 1)), gaps(Layout(1, 1))) == ([10, 60], [10, 10])


def test_flexible_roles_follow_a_shifting_load_that_no_fixed_layout_can():
    profile = Profile.load(Path(__file__).parents[2] / "configs/profile-8b.json")
    rng, lengths = random.Random(0), [(8000, 100)] * 150 + [(1000, 1200)] * 150
    traffic = TrafficSample(
        [
            TraceRequest(100 * n, drawn_length(tokens_in, rng), [], 2048, drawn_length(out, rng))
            for n, (tokens_in, out) in enumerate(lengths)
        ]
    )
    search = Search(traffic, 10, profile, LatencyTargets(1, 0.01, 0.9), lambda _: None)
    assert search.meets(Layout.flexible(4))
    assert not any(search.meets(Layout(ctx, 4 - ctx)) for ctx in range(4))


def test_a_target_for_the_gap_rules_plain_serving_out(plan):
    flags = f"--profile costs.json {TRAFFIC} --tpot-ms 100 --json"
    without, with_gap = (
        json.loads(plan(flags + gap)[1].splitlines()[-1]) for gap in ("", " --gap-ms 20")
    )
    assert without["plain"] < with_gap["plain"]
    assert any(row["is_flexible"] for row in with_gap["rows"])


def test_a_prompt_goes_in_chunks_and_a_cached_prefix_is_not_computed():
    first, second = served([(0, 250, 1, [1, 2, 3]), (1000, 64, 1, [1, 2, 3])], Layout(1, 1))
    assert (first, second) == ((3 * 10 + 250, 0), (10 + 16, 0))


@pytest.mark.parametrize("limit", [{"max_batch_size": 1}, {"pool_tokens": 128}])
def test_a_full_gen_delays_the_first_token(limit):
    requests = [(0, 20, 101, []), (100, 20, 2, [])]
    assert served(requests, Layout(1, 1), **limit) == [(30, 10), (30 + 1000 - 100, 10)]


def test_waits_agree_with_queueing_theory():
    """Poisson arrivals at one server wait for rate * E[S^2] / (2 * (1 - load)) on average."""
    traffic, rate = from_description(1, 20, 1, 0, 3000, 1), 25
    profile = costs(step=0, max_batch_size=1)
    work = [len(arrival.tokens) / 1000 for arrival in traffic.arrivals]
    mean, square = statistics.fmean(work), statistics.fmean(s * s for s in work)
    ttfts = [s.ttft for s in simulate(traffic, rate, Layout(0, 1), profile, Policies())]
    expected = rate * square / (2 * (1 - rate * mean))
    assert statistics.fmean(ttfts) - mean == pytest.approx(expected, rel=0.15)


def test_a_fit_recovers_the_costs_and_makes_none_negative():
    true = costs(per_sequence=1e-3, per_context_token=1e-6, per_token_pair=1e-7, request=0.003)
    true = msgspec.structs.replace(true, least_prefill_step=0.04)
    batches = [(1, 20), (8, 160), (1, 900), (4, 3600)]
    steps = [StepTime(*batch, true.step + true.decode(*batch)) for batch in batches]
    prefills = [PromptTime(n, true.request + true.lone_prefill(n)) for n in (16, 200, 450, 1000)]
    falling = [PromptTime(n, true.lone_prefill(n) + s) for n, s in [(16, 0.005), (1000, 0.0049)]]
    found = fit(Limits(4096, 8, 100), steps, prefills, falling, true.step + 0.03)
    wanted = msgspec.structs.asdict(true) | {"hand_off": 0.005}
    assert msgspec.structs.asdict(found) == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(("tpot", "choice"), [(0.0101, "Disaggregate"), (1, "Serve plainly")])
def test_the_search_finds_the_fewest_workers(tpot, choice):
    traffic = from_description(12, 100, 20, 0, 50, 1)
    search = Search(traffic, 12, COSTS, LatencyTargets(0.5, tpot, 0.9), lambda _: None)
    found = Plan.find(search)
    assert found.verdict().startswith(choice)
    fewer = found.disaggregated.workers - 1
    assert not any(search.meets(Layout(ctx, fewer - ctx)) for ctx in range(1, fewer))
    assert not search.meets(Layout(0, found.plain.gen - 1))
    for layout, outcome, peak_rate in found.rows:
        assert (outcome.within_targets >= 0.9) == (peak_rate >= 12) == search.meets(layout)


def test_a_trace_gets_a_table_and_a_plot(plan, tmp_path):
    rows = [f"{second / 4},100,20" for second in range(20)]
    (tmp_path / "t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    code, output = plan("t.csv --profile costs.json --plot plan.png --json")
    assert code == 0
    assert "20 requests at 4 a second, with a mean of 100 tokens in and 20 out" in output
    assert json.loads(output.splitlines()[-1])["disaggregated"] == {"ctx": 1, "gen": 1}
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rate 1", "give either a trace, or --rate"),
        ("hot", "does not say how long the replies are"),
        (f"{TRAFFIC} --prefix-tokens 100", "must be fewer than"),
        (f"{TRAFFIC} --input-tokens 9000", "does not fit in a worker's pool of 4,096"),
        (f"{TRAFFIC} --profile none.json", "cannot read the profile none.json"),
        (f"{TRAFFIC} --tpot-ms 9", "Not even 128 workers"),
    ],
)
def test_what_cannot_be_planned_gets_its_cause(plan, flags, cause):
    code, output = plan(f"--profile costs.json {flags}")
    assert code == 1
    assert cause in output


def test_it_measures_a_real_cluster_and_checks_itself(plan, kvrelay_cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", kvrelay_cluster.coordinator.secret)
    (tmp_path / "small.yaml").write_text("max_batch_size: 2")
    flags = "--rate 20 --input-tokens 16 --output-tokens 4 --max-requests 6 --check --json"
    targets = "--ttft-ms 1e6 --tpot-ms 1e6 --save-profile new.json"
    code, output = plan(f"-c small.yaml --url {kvrelay_cluster.url} {flags} {targets}")
    assert code == 0
    checks = json.loads(output.splitlines()[-1])["checks"]
    assert [(c["ctx"], c["gen"], c["real"]["goodput"]) for c in checks] == [(1, 1, 20), (0, 2, 20)]
    measured = Profile.load(tmp_path / "new.json")
    assert measured.pool_tokens == 8192
    assert measured.lone_prefill(16) > 0


def test_a_burst_shows_the_cost_of_tokens_that_a_slow_launch_hides():
    """Each step takes 25 ms to launch, and meanwhile computes 50 tokens a millisecond."""
    lone = [PromptTime(n, max(0.025, n / 50_000)) for n in (16, 500, 1000, 2000)]
    limits, steps = Limits(65_536, 256, 8192), [StepTime(1, 16, 0.005), StepTime(8, 9000, 0.006)]
    profile = fit(limits, steps, [*lone, PromptTime(1000, 24 * 0.02, 24)], lone, 0.02)

    assert profile.prefill(0, 1000) == pytest.approx(0.02, rel=0.15)
    assert profile.lone_prefill(8000) == pytest.approx(0.16, rel=0.15)
    assert profile.request + profile.lone_prefill(16) == pytest.approx(0.025, rel=0.15)
