"""What must stay flat, quick or quiet in a cluster without faults."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from kvrelay.console.progress import progress
from kvrelay.testing import Cluster, wait_until
from tests.system.support import fresh_prompt, generation_leg

REQUESTS = 10_000
WARM_UP = 5000  # fills every bounded history, such as ctx's 4,096 remembered endings
MIB = 1 << 20


def soak_steady(scale):
    """Yields whether each check passed, and what it found."""
    with Cluster(gen=2, log_level="warning") as cluster:
        yield from memory_and_descriptors(cluster, scale)
        yield from disconnects(cluster)
        yield from idling(cluster, 60 * scale)
        yield from beside_a_frozen_gen(cluster)


def memory_and_descriptors(cluster, scale):
    def request(number):
        call = cluster.coordinator.send(
            fresh_prompt(20 + number % 100), max_tokens=2, stream=bool(number % 2)
        )
        if number % 50 == 0:
            call.disconnect()
            call.close()
        else:
            call.reply().ok()
        advance("steady traffic")

    def usage_after(requests):
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(request, range(requests)))
        cluster.wait_clean()
        processes = [psutil.Process(server.pid) for server in cluster.servers]
        return [(process.memory_info().rss / MIB, process.num_fds()) for process in processes]

    warm_up, requests = round(WARM_UP * scale), round(REQUESTS * scale)
    with progress("steady traffic", warm_up + requests) as advance:
        before, after = usage_after(warm_up), usage_after(requests)
    for server, (rss, fds), (new_rss, new_fds) in zip(cluster.servers, before, after, strict=True):
        # Descriptors vary with the connections that are kept alive, which the clients bound.
        yield (
            new_rss - rss < 4 and new_fds - fds <= 16,
            f"{server.name} over {requests} requests: {rss:.1f} to {new_rss:.1f} MiB, "
            f"{fds} to {new_fds} descriptors",
        )


def disconnects(cluster):
    for point in "coordinator.handoff", "ctx.chunk", "gen.decode":
        times = []
        for _ in range(20):
            cluster.inject(point, "delay", ms=60_000)
            call = cluster.coordinator.send(fresh_prompt(200))
            wait_until(lambda point=point: cluster.fired(point))
            start = time.perf_counter()
            call.disconnect()
            cluster.wait_clean()
            times.append(1000 * (time.perf_counter() - start))
            cluster.clear_faults()
        yield max(times) < 100, f"clean at most {max(times):.0f} ms after a disconnect at {point}"


def hand_off_ms(cluster, gen):
    prompt = fresh_prompt(200)
    start = time.perf_counter()
    cluster.generation_only(prompt, cluster.context_only(prompt), on=gen, max_tokens=1).ok()
    return 1000 * (time.perf_counter() - start)


def usual_ms(cluster, gen):
    return statistics.median(hand_off_ms(cluster, gen) for _ in range(50))


def idling(cluster, seconds):
    gen = cluster.gen[0]
    usual = usual_ms(cluster, gen)
    processes = [psutil.Process(server.pid) for server in cluster.servers]
    for process in processes:
        process.cpu_percent()
    time.sleep(seconds)
    busiest = max(process.cpu_percent() for process in processes)
    yield busiest < 2, f"idle for {seconds:g} s, the busiest process took {busiest}% of a core"
    first = hand_off_ms(cluster, gen)
    yield first < 3 * usual, f"the next request took {first:.1f} ms; usually {usual:.1f} ms"


def beside_a_frozen_gen(cluster):
    healthy, frozen = cluster.gen
    usual = usual_ms(cluster, healthy)
    prompts = [fresh_prompt(700) for _ in range(8)]
    tickets = [cluster.context_only(prompt) for prompt in prompts]
    cluster.inject("ctx.send", "delay", ms=500, count=len(prompts))
    calls = [frozen.send(p, **generation_leg(t)) for p, t in zip(prompts, tickets, strict=True)]
    wait_until(lambda: cluster.fired("ctx.send") == len(prompts))
    frozen.freeze()
    time.sleep(0.6)  # until its sends are open
    beside, stuck = usual_ms(cluster, healthy), len(cluster.ctx[0].transfers())
    frozen.thaw()
    for call in calls:
        call.reply().ok()
    yield (
        stuck == len(prompts) and beside < 1.5 * usual,
        f"beside {stuck} transfers to a frozen gen a hand-off took {beside:.1f} ms; "
        f"usually {usual:.1f} ms",
    )
