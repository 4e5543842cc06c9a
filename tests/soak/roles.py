"""The simulated peak rate of flexible roles, checked on real workers whose steps are paced."""

import os
import statistics
import sys

from kvrelay.bench.roles import Mix, draw_load
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.plan.measure import compare, measure_profile
from kvrelay.plan.search import Search
from kvrelay.plan.simulation import Layout
from kvrelay.testing import Cluster

LOADS = {
    "steady": [Mix([(200, 40)])],
    "shifting": [Mix([(300, 15)]), Mix([(40, 150)], pace=1.5)],
}
TARGETS = LatencyTargets(1.5, 0.06, 0.9)
AIMS = {"ttft_ms": 1000 * TARGETS.ttft, "tpot_ms": 1000 * TARGETS.tpot}
REQUESTS, WORKERS, ERROR = 510, 4, 0.15
PROFILES = 3  # a slightly other one places requests otherwise, which moves a peak by up to 8%
PACED = {
    "fork": False,
    "env": {"PYTHONPATH": os.pathsep.join(["tests/plan/paced", *sys.path[1:]])},
    "num_threads": 1,
    "max_batch_size": 32,
    "max_num_tokens": 256,
    "worker_timeout_ms": 20_000,
    "kv_cache_config": {"max_tokens": 32768},
}


def soak_roles(scale, seed):
    """The real peak is within ERROR if the targets hold so far below it, and not so far above."""
    loads = {name: draw_load(each, round(REQUESTS * scale), seed) for name, each in LOADS.items()}
    with Cluster(**PACED) as pair:
        profiles = [measure_profile(pair, loads["steady"], print) for _ in range(PROFILES)]
    for name, traffic in loads.items():
        searches = [Search(traffic, 1, each, TARGETS, lambda trial: None) for each in profiles]
        peaks = [each.peak_rate(Layout.flexible(WORKERS), precision=1.01) for each in searches]
        search = searches[peaks.index(peak := statistics.median(peaks))]
        print(f"{name}: the profiles give peaks of", *(f"{each:.2f}" for each in peaks))
        others = [Layout(ctx, WORKERS - ctx) for ctx in range(WORKERS)]
        best, layout = max((search.peak_rate(each, precision=1.01), each) for each in others)
        print(f"{name}: simulated peaks of {peak:.2f} a second, and {best:.2f} on {layout}")
        for factor in 1 - ERROR, 1 + ERROR:
            search = Search(traffic, factor * peak, search.profile, TARGETS, print)
            with Cluster(ctx=1, gen=WORKERS - 1, roles="flexible", **AIMS, **PACED) as cluster:
                _, predicted, real = next(compare(cluster, search, print))
            yield (
                (real.within_targets >= TARGETS.share) == (factor < 1),
                f"{name} at {factor:.2f} of the simulated peak: {real.within_targets:.1%} within "
                f"the targets, and {predicted.within_targets:.1%} in simulation",
            )
