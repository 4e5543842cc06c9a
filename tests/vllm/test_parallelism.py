"""Servers of several ranks, which one GPU cannot hold, and servers with both roles."""

from importlib.metadata import version

import pytest

from kvrelay.launch.host import reserve_port
from kvrelay.testing import Cluster, default_model, wait_until
from tests.vllm.checks import check_pair
from tests.vllm.layouts import flags
from tests.vllm.servers import BLOCK, DEVICE, fresh_prompt, pair, serve_by_hand

pytestmark = pytest.mark.usefixtures("shared_card")
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="NCCL takes a GPU for each rank")


@on_the_cpu
def test_pipelines_with_different_splits():
    model = str(default_model(head_dim=64, num_hidden_layers=4))
    # On a CPU, vLLM sets a pipeline's buffers up only if it believes that it is compiling.
    stages = {"pipeline_parallel_size": 2, "enable_cuda_graphs": True, **flags("-cc.mode=1")}
    cluster = pair(stages, stages, model=model)
    for server, split in zip(cluster.workers, ["1,3", "3,1"], strict=True):
        server.start(env={"VLLM_PP_LAYER_PARTITION": split, "TORCHDYNAMO_DISABLE": "1"})

    with cluster:
        check_pair(cluster)


@on_the_cpu
def test_each_data_parallel_rank_is_a_worker():
    by_cache = {"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}}
    cluster = pair(data_parallel_size=2, context_servers=by_cache)
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}  # refused with an API server for each rank
    if version("vllm") >= "0.36":  # which would want a NUMA node for each
        env |= {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    for server in cluster.workers:
        server.start(env=env)

    with cluster:
        check_pair(cluster)

        ranks = Cluster.attach(cluster.url, secret=cluster.coordinator.secret)
        assert len({rank.stats()["epoch"] for rank in ranks.workers}) == 4
        for holder in 1, 0, 1:
            check_that_a_prefix_finds_its_rank(cluster, ranks, holder)
        # Not sooner: a rank whose last report still counts a reference can miss a whole burst.
        assert all(rank.stats()["transfers"]["completed"] for rank in ranks.workers)


def check_that_a_prefix_finds_its_rank(cluster, ranks, holder):
    def indexed():
        return cluster.members()[holder]["indexed_blocks"]

    prefix, before = fresh_prompt(8 * BLOCK), indexed()
    body, header = {"prompt": prefix, "max_tokens": 1}, {"X-data-parallel-rank": str(holder)}
    cluster.ctx[0].post("/v1/completions", body, headers=header).ok()
    wait_until(lambda: indexed() == before + 8, "that rank's events")
    completed = ranks.ctx[holder].stats()["transfers"]["completed"]

    cluster.complete(prefix + fresh_prompt(5)).ok()

    ranks.wait_clean()
    assert ranks.ctx[holder].stats()["transfers"]["completed"] == completed + 1


@on_the_cpu
def test_a_server_of_two_nodes():
    """The nodes are two `vllm serve` commands, which share nothing but TCP and the secret."""
    cluster = pair(ctx={"tensor_parallel_size": 2})
    with reserve_port() as meeting:
        nodes = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={meeting.getsockname()[1]}"
        nodes += ("--distributed-executor-backend=mp",)
        (ctx,) = cluster.ctx
        ctx.process = serve_by_hand(ctx, *nodes, "--node-rank=0")
        second = serve_by_hand(ctx, *nodes, "--node-rank=1", "--headless")
        try:
            with cluster:
                check_pair(cluster)
        finally:
            second.signal(9)


def test_servers_with_both_roles():
    cluster = pair()
    for server in cluster.workers:
        server.process = serve_by_hand(server, kv_role="kv_both")

    with cluster:
        check_pair(cluster)

        (gen,), (ctx,), prompt = cluster.ctx, cluster.gen, fresh_prompt(100)  # the other way round
        ticket = cluster.context_only(prompt, on=ctx)
        reply = cluster.generation_only(prompt, ticket, on=gen, max_tokens=1)
        assert reply.ok().tokens == cluster.reference(prompt, max_tokens=1).tokens
        assert gen.stats()["role"] == "ctx+gen"
