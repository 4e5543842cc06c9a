"""Times a real ctx and a real gen worker, on prompts like the traffic's."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import uvloop

from kvrelay.core.config import ROLES, ClusterConfig, Role
from kvrelay.core.errors import KVRelayError
from kvrelay.core.layout import blocks_for
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.engines import ENGINES
from kvrelay.launch.running import RunningCluster, find_cluster
from kvrelay.launch.server import ServerProcess, get_json
from kvrelay.loadgen.client import ClientLoad, LatencySample, measure, replay
from kvrelay.plan.fit import Limits, PromptTime, StepTime, fit
from kvrelay.plan.profile import Profile
from kvrelay.plan.search import Comparison, LayoutOutcome, Search
from kvrelay.plan.simulation import Layout, Policies
from kvrelay.plan.traffic import TrafficSample

Cluster = RunningCluster[ServerProcess]

_SHORT = 16  # tokens
_REPEATS = 4
_TIMED_STEPS = 16
_BURST_STEPS = 3


def reach(
    url: str | None, config: ClusterConfig, *, whole: bool
) -> AbstractContextManager[Cluster]:
    """The cluster at `url`, or one to start: all of the file's workers, or one of each role."""
    if url:
        cluster = find_cluster(ServerProcess, url)
        if not (cluster.ctx and cluster.gen):
            raise KVRelayError(f"{url} needs a ctx and a gen worker that are serving")
        _check_engine(cluster.members()[0]["engine"])
        return nullcontext(cluster)
    _check_engine(config.context_servers.engine)
    ctx, gen = config.context_servers, config.generation_servers
    ctx.enable_cuda_graphs = gen.enable_cuda_graphs  # a ctx decodes too, when it serves plainly
    config.disagg_cluster = None  # or these workers would join the real cluster
    if whole:
        return LocalCluster(ServerProcess, config, ctx=ctx.num_to_start, gen=gen.num_to_start)
    config.roles = "fixed"
    return LocalCluster(ServerProcess, config, ctx=1, gen=1)


def measure_profile(
    cluster: Cluster, traffic: TrafficSample, say: Callable[[str], None]
) -> Profile:
    """The cluster must be idle."""
    if cluster.info()["roles"] == "flexible":
        raise KVRelayError(
            "hand-offs cannot be timed under `roles: flexible`: give a --profile, which "
            "--save-profile writes in a run without --check and --url"
        )
    ctx, gen = (_serving(cluster, role) for role in ROLES)
    limits = Limits(_pool_tokens(cluster, gen), gen["max_batch_size"], gen["max_num_tokens"])
    usual = traffic.input_quantile(0.5)
    prefills, hand_offs, steps = list[PromptTime](), list[PromptTime](), []
    for tokens in sorted({_SHORT, usual // 2 + 1, usual, traffic.input_quantile(0.95)}):
        say(f"measuring prompts of {tokens:,} tokens")
        load = ClientLoad(_REPEATS, 1, tokens, 1)
        for times, server in (prefills, cluster.ctx[0]), (hand_offs, cluster.coordinator):
            ttft = statistics.median(sample.ttft for sample in _run(server, load))
            times.append(PromptTime(tokens, ttft / 1000))
    # On a GPU, a short prompt's tokens show their cost only when there are many.
    burst = min(_BURST_STEPS * ctx["max_num_tokens"] // usual, _largest_batch(limits, usual))
    if burst > 1:
        say(f"measuring {burst} prompts at once")
        samples = _run(cluster.ctx[0], ClientLoad(burst, burst, usual, 1))
        prefills.append(PromptTime(usual, max(each.ttft for each in samples) / 1000, burst))
    for tokens in sorted({_SHORT, usual}):
        largest = _largest_batch(limits, tokens)
        for batch in sorted({1, max(1, largest // 4), largest}):
            say(f"measuring batches of {batch} after {tokens:,} tokens")
            steps.append(_time_steps(cluster.gen[0], limits, batch, tokens))
    learnt = _serving(cluster, "ctx")["work"]["costs"]
    least_step = learnt["step"] + learnt["per_prefill_step"] if learnt else 0
    limits = limits._replace(max_num_tokens=ctx["max_num_tokens"])
    return fit(limits, steps, prefills, hand_offs, least_step)


def compare(cluster: Cluster, search: Search, say: Callable[[str], None]) -> Iterator[Comparison]:
    """Serve the traffic for real and in simulation: with the hand-off, and then plainly."""
    info, traffic = cluster.info(), search.traffic
    routing = info["routing"]
    policies = Policies(routing["ctx"]["policy"], routing["gen"]["policy"], "round_robin")
    layout = Layout(len(cluster.ctx), len(cluster.gen))
    if info["roles"] == "flexible":
        layout = Layout.flexible(layout.workers)
        policies = Policies(plain="round_robin", aims=search.policies.aims)
    for each, servers in (
        (layout, [cluster.coordinator]),
        (Layout(0, layout.workers), cluster.workers),
    ):
        say(f"serving the traffic on {each} for {len(traffic.requests) / search.rate:,.0f} s")
        urls, key = [server.url for server in servers], servers[0].secret or servers[0].api_key
        samples, _ = uvloop.run(replay(urls, key, traffic.requests, search.rate / traffic.rate))
        if error := next((sample.error for sample in samples if sample.error), None):
            raise KVRelayError(f"a request failed on {each}, so the check is void: {error}")
        real = LayoutOutcome.of((sample.latency for sample in samples), search.rate, search.targets)
        yield Comparison(each, search.outcome(each, policies), real)


def _check_engine(name: str) -> None:
    if not (engine := ENGINES[name]).serves_alone:
        raise KVRelayError(f"{engine.title}'s workers cannot be timed alone: give a --profile")


def _serving(cluster: Cluster, role: Role) -> dict[str, Any]:
    return next(w for w in cluster.members() if (w["role"], w["state"]) == (role, "serving"))


def _pool_tokens(cluster: Cluster, gen: dict[str, Any]) -> int:
    if not (layout := gen["layout"]):
        raise KVRelayError("the workers must be kvrelay's, or servers with its connector")
    stats = get_json(f"{cluster.gen[0].admin_url}/stats", cluster.gen[0].secret)
    blocks = stats["blocks"]["total"] // len(layout["groups"])
    return int(blocks * layout["tokens_per_block"])


def _largest_batch(limits: Limits, tokens: int) -> int:
    """That surely fits in the pool, and whose prompts take only a few dozen steps."""
    room = min(limits.pool_tokens * 3 // 4, 32 * limits.max_num_tokens)
    return max(1, min(limits.max_batch_size, room // (tokens + 4 * _TIMED_STEPS)))


def _time_steps(gen: ServerProcess, limits: Limits, batch: int, tokens: int) -> StepTime:
    """Times the middle of each reply, when all the prompts are in and no reply has ended."""
    margin = blocks_for(batch * tokens, limits.max_num_tokens) + 4
    samples = _run(gen, ClientLoad(batch, batch, tokens, _TIMED_STEPS + 2 * margin))
    gaps = [
        statistics.fmean(s.gaps[margin:-margin]) if len(s.gaps) == s.tokens - 1 else s.tpot
        for s in samples
    ]
    context = tokens + margin + _TIMED_STEPS // 2
    return StepTime(batch, batch * context, max(statistics.fmean(gaps), 0.001) / 1000)


def _run(server: ServerProcess, load: ClientLoad) -> list[LatencySample]:
    samples, _ = uvloop.run(measure([server.url], server.secret or server.api_key, load))
    if error := next((sample.error for sample in samples if sample.error), None):
        raise KVRelayError(
            f"{server.name} failed a prompt of {load.input_tokens:,} tokens: {error}"
        )
    return samples
