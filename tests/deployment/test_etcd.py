import asyncio
import contextlib

from kvrelay.api import stay_registered
from kvrelay.api.etcd import watch_members
from kvrelay.core.config import MembershipConfig
from kvrelay.testing.host import reserve_port
from tests.coordinator.stage import ScriptedWorker, Stage, until


def background(stage, coroutine):
    """Runs it until the returned function is awaited, or the stage ends."""
    task = asyncio.create_task(coroutine)

    async def end():
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    stage.push_async_callback(end)
    return end


async def test_workers_join_and_leave_and_serving_outlives_etcd(etcd):
    async def join(role, membership):
        worker = ScriptedWorker(role)
        await worker.start()
        stage.push_async_callback(worker.server.stop)
        return worker, background(stage, stay_registered(membership, role, worker.url))

    async def knows(workers, etcd_reachable):
        async def agrees():
            info = await stage.get("/cluster_info")
            seen = {(w["url"], w["state"]) for w in info["workers"]}, info["etcd_reachable"]
            return seen == ({(worker.url, "serving") for worker in workers}, etcd_reachable)

        await until(agrees)

    async with Stage() as stage:
        spare, address = (
            f"127.0.0.1:{stage.enter_context(reserve_port()).getsockname()[1]}" for _ in range(2)
        )
        settings = {"cluster_uri": f"etcd://{spare},{address}", "heartbeat_interval_sec": 0.1}
        ours = MembershipConfig(**settings)
        await stage.start(ctx=(), gen=(), disagg_cluster=settings)
        (ctx, _), (gen, deregister) = await join("ctx", ours), await join("gen", ours)
        await join("gen", MembershipConfig(cluster_name="another", **settings))
        for no_address in "[1:2]:80", "127.0.0.1:99999":
            background(stage, stay_registered(ours, "gen", no_address))
        await asyncio.to_thread(etcd.start, address)
        await knows([ctx, gen], True)

        etcd.kill()
        await knows([ctx, gen], False)
        assert (await stage.complete()).status == 200

        late, _ = await join("gen", ours)
        await asyncio.to_thread(etcd.start, address)
        await knows([ctx, gen, late], True)
        listings = []
        background(stage, watch_members(ours, listings.append))
        await until(lambda: {("ctx", ctx.url), ("gen", gen.url), ("gen", late.url)} in listings)

        await deregister()
        await gen.die()
        await knows([ctx, late], True)
        assert (await stage.complete()).status == 200
