"""Several coordinators before the same workers, and several processes behind one port."""

import copy
import dataclasses
import re
import signal

import psutil
import pytest

from kvrelay.launch.host import reserve_port
from kvrelay.testing import wait_until

pytestmark = pytest.mark.kvrelay(ctx=2, context_servers={"router": {"type": "kv_cache_aware"}})


@pytest.fixture
def start_another(kvrelay_cluster, tmp_path):
    first = kvrelay_cluster.coordinator
    launch = copy.deepcopy(first.launch)
    launch.config_file, launch.log_file = tmp_path / "config.yaml", tmp_path / "log"
    with reserve_port() as holder:
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        another = dataclasses.replace(first, url=url, admin_url=url, launch=launch, process=None)

        def start(**settings):
            another.start(**settings)
            another.wait_healthy()
            return another

        yield start
        another.kill()


def test_a_new_coordinator_knows_what_the_first_has_cached(kvrelay_cluster, start_another):
    prompts = ["a" * 100, "b" * 100, "c" * 100]
    answers = [kvrelay_cluster.complete(prompt).tokens for prompt in prompts]
    second = start_another()
    wait_until(lambda: not any(w["degraded"] for w in second.get("/cluster_info").body["workers"]))
    for prompt, answer in zip(reversed(prompts), reversed(answers), strict=True):
        reply = second.complete(prompt)
        assert reply.tokens == answer
        assert reply.body["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


def test_processes_on_one_port_answer_as_one(start_another):
    many = start_another(num_workers=3, context_servers={"router": {"type": "round_robin"}})

    def sampled(name):
        pattern = rf"^kvrelay_coordinator_{name} (\S+)$"
        return [float(value) for value in re.findall(pattern, many.get("/metrics").body, re.M)]

    wait_until(lambda: sampled(r'workers\S*role="...",state="serving"}') == [2, 1] * 3)
    many.inject("coordinator.handoff", "delay", ms=0)
    for _ in range(40):
        many.complete("x", max_tokens=1).ok()
    served = sampled(r'requests_total{outcome="ok"\S*')
    assert (sum(served), sum(map(bool, served))) == (40, 3)
    assert len(many.get("/perf_metrics").body) == many.faults()[0]["fired"] == 40
    assert many.get("/cluster_info?details=1").body["last_minute"]["ok"] == 40
    assert many.post("/faults", {"point": "nowhere", "action": "drop"}).status == 400

    children = psutil.Process(many.pid).children()
    assert many.terminate() == 0
    assert [child.is_running() for child in children] == [False, False]


def test_a_second_signal_cuts_the_drain_short(kvrelay_cluster, start_another):
    another = start_another(context_servers={"router": {"type": "round_robin"}})
    kvrelay_cluster.inject("gen.decode", "drop")
    call = another.send("x", stream=True)
    next(call.events())
    another.signal(signal.SIGTERM)
    wait_until(lambda: another.get("/health").status == 503)
    assert another.terminate() == 0
    call.close()


def test_processes_on_one_port_end_together(start_another):
    many = start_another(num_workers=2, context_servers={"router": {"type": "round_robin"}})
    psutil.Process(many.pid).children()[0].send_signal(signal.SIGKILL)
    assert many.wait_exit() != 0
    assert "a coordinator process ended" in many.log()
