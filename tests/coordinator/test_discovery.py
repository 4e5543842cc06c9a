"""Workers that come and go by DNS or by a reload, and how many of them are wanted."""

import asyncio
import signal
import socket
from types import SimpleNamespace

import pytest
import yaml

from kvrelay.coordinator.fleet.demand import Demand
from kvrelay.coordinator.fleet.discovery import Discovery
from kvrelay.core.config import load_config
from kvrelay.core.config.load import amend_config
from kvrelay.core.events import Load, WorkerStatus
from kvrelay.testing import wait_until
from tests.coordinator.stage import ScriptedWorker, until


@pytest.fixture
async def names(monkeypatch):
    """The addresses of each name. scripts/test-kubernetes asks a real DNS server."""
    records = {}

    async def getaddrinfo(name, port, **_):
        if name not in records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        families = {False: socket.AF_INET, True: socket.AF_INET6}
        return [(families[":" in host], 0, 0, "", (host, 0)) for host in records[name]]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    return records


async def test_a_name_stands_for_all_its_addresses(names):
    section = {"urls": ["dns://gens:1", "b:1"], "admin_urls": ["dns://gens:2", "b:3"]}
    settings = {"engine": "vllm", "dns_refresh_ms": 1, "generation_servers": section}
    reports, fixed = [], {("gen", "b:1"): "b:3"}
    discovery = Discovery(load_config(None, settings), lambda *report: reports.append(report))
    running = asyncio.create_task(discovery.run())

    names["gens"] = ["127.0.0.3", "::1", "127.0.0.2"]
    both = {("gen", f"127.0.0.{n}:1"): f"127.0.0.{n}:2" for n in (2, 3)}
    await until(lambda: (both | fixed, set()) in reports)
    del names["gens"]  # nobody is dismissed for that
    await until(lambda: (fixed, set()) in reports)
    assert "the name gens of the gen workers has no address" in discovery.problems[0]
    names["gens"] = ["::1"]
    await until(lambda: ({("gen", "[::1]:1"): "[::1]:2"} | fixed, set(both)) in reports)
    assert discovery.problems == []
    running.cancel()


def list_gens(stage, urls, **more):
    changed = {"generation_servers": {"urls": urls, **more}}
    stage.coordinator.reload(amend_config(stage.config, changed))


async def knows(stage, workers):
    async def agrees():
        listed = (await stage.get("/cluster_info"))["workers"]
        return [w["url"] for w in listed if w["state"] == "serving"] == [
            worker.url for worker in workers
        ] and len(listed) == len(workers)

    await until(agrees)


async def test_a_worker_that_is_taken_off_the_list_finishes_its_requests(stage):
    await stage.start(gen=[{}, {}], worker_timeout_ms=1000, max_retries=0)
    (old, new), go_on = stage.gen, asyncio.Event()
    old.script[1] = lambda job: go_on.wait()
    open_request = asyncio.create_task(stage.complete(stream=True))
    await until(lambda: old.jobs)
    list_gens(stage, [new.url])
    await stage.sees(old, "draining")
    assert [(await stage.complete()).status for _ in range(3)] == [200] * 3
    go_on.set()
    assert (len((await open_request).tokens), len(old.jobs)) == (4, 1)
    await knows(stage, [*stage.ctx, new])
    list_gens(stage, [new.url, old.url])
    await knows(stage, [*stage.ctx, new, old])


async def test_queued_requests_outlast_a_swap_of_the_only_gen(stage):
    await stage.start(gen=[{"max_batch_size": 1}], max_retries=0)
    (old,), new, go_on = stage.gen, ScriptedWorker("gen"), asyncio.Event()
    await new.start()
    stage.push_async_callback(new.server.stop)
    old.script[1], new.silent = lambda job: go_on.wait(), True
    requests = asyncio.gather(*(stage.complete() for _ in range(30)))
    await until(lambda: old.jobs)

    list_gens(stage, [new.url])
    await stage.sees(old, "draining")
    go_on.set()
    await asyncio.wait([requests], timeout=0.3)
    new.silent = False

    assert [answer.status for answer in await requests] == [200] * 30


async def test_known_workers_serve_on_while_their_name_does_not_resolve(stage, names):
    await stage.start(dns_refresh_ms=1)
    names["gens"] = ["127.0.0.1"]
    list_gens(stage, [f"dns://gens:{stage.gen[0].port}"])
    await stage.complete()
    del names["gens"]

    async def warns():
        return "gens of the gen workers has no address" in str(await stage.get("/cluster_info"))

    await until(warns)
    assert (await stage.complete()).status == 200


async def test_the_name_of_a_model_that_has_left_does_not_pass_to_another(stage):
    both = [{"models": ["base"]}, {"models": ["other"]}]
    await stage.start_vllm(ctx=both, gen=both, worker_timeout_ms=500)
    staying = stage.ctx[0], stage.gen[0]
    ctx, gen = ({"urls": [s.url], "admin_urls": [s.url]} for s in staying)
    changed = {"context_servers": ctx, "generation_servers": gen}
    stage.coordinator.reload(amend_config(stage.config, changed))
    await knows(stage, staying)
    assert (await stage.complete(model="other")).status == 503
    assert (await stage.complete(model="base")).status == 200


@pytest.mark.kvrelay(gen=2, num_workers=2, worker_timeout_ms=1000)
def test_sighup_reloads_every_process_and_a_broken_file_changes_nothing(kvrelay_cluster):
    coordinator = kvrelay_cluster.coordinator
    file = coordinator.launch.config_file
    settings = yaml.safe_load(file.read_text())

    def reload(text, expected):
        file.write_text(text)
        coordinator.signal(signal.SIGHUP)
        wait_until(lambda: coordinator.log().count(expected) == 2, expected)
        kvrelay_cluster.complete(range(1, 9)).ok()

    reload("context_servers: [", "not reloaded")
    leaving = settings["generation_servers"]["urls"].pop()
    reload(yaml.safe_dump(settings), f"gen {leaving} has left")
    assert "take a restart" not in coordinator.log()
    settings["generation_servers"]["urls"].append(leaving)
    reload(yaml.safe_dump(settings | {"max_retries": 7}), "take a restart")
    kvrelay_cluster.wait_ready()


def worker(role, requests, foreign=0, **status):
    status = WorkerStatus(role=role, max_batch_size=10, **status)
    load = {"requests": requests, "foreign": Load(foreign)}
    return SimpleNamespace(roles=(role,), state="serving", status=status, **load)


@pytest.mark.parametrize(
    ("workers", "settings", "wanted"),
    [
        ([worker("ctx", 0), worker("gen", 0), worker("gen", 0)], {}, (1, 1)),
        ([worker("ctx", 5), worker("ctx", 0, foreign=1), worker("gen", 7)], {}, (3, 1)),
        ([worker("gen", 10), worker("gen", 6, foreign=6)], {}, (1, 4)),
        ([worker("gen", 3, waiting=1)], {}, (1, 2)),  # its pool is full
        ([worker("gen", 8)], {"requests_per_gen": 4, "target_utilization": 0.5}, (1, 4)),
    ],
)
def test_the_wanted_workers_follow_the_load(workers, settings, wanted):
    demand = Demand(load_config(None, {"autoscaling": settings}))
    demand.sample(workers, 0.25)
    assert (demand.wanted("ctx"), demand.wanted("gen")) == wanted


def test_a_burst_moves_the_wanted_number_little_and_a_lasting_load_all_the_way():
    demand = Demand(load_config())
    demand.sample([worker("gen", 0)], 300)
    demand.sample([worker("gen", 20)], 1)
    assert demand.wanted("gen") == 1
    demand.sample([worker("gen", 20)], 300)
    assert demand.wanted("gen") == 3


async def test_the_coordinator_exports_what_each_role_wants(stage):
    await stage.start(gen=[{"max_batch_size": 1}], autoscaling={"window_ms": 1})
    go_on = asyncio.Event()
    stage.gen[0].script[1] = lambda job: go_on.wait()
    requests = asyncio.gather(stage.complete(), stage.complete())

    async def wants_three():
        return 'coordinator_wanted_workers{role="gen"} 3.0' in await stage.get("/metrics")

    await until(wants_three)
    assert (await stage.get("/cluster_info"))["wanted_workers"] == {"ctx": 1, "gen": 3}
    go_on.set()
    await requests
