"""Workers with few file descriptors serve a request or refuse it, and leave none unanswered."""

import resource
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from kvrelay.testing import Cluster

FILES = 128


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(max_batch_size=512)
    for worker in cluster.workers:
        worker.start()  # it reads its limit once the model has loaded
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
    with cluster:
        yield cluster


def burst(server):
    """More requests than a worker has descriptors, all at once."""
    calls = [server.send([1, 2, 3], max_tokens=2) for _ in range(2 * FILES)]
    return [call.reply() for call in calls]


def test_the_coordinator_sends_no_more_than_a_worker_can_accept(cluster):
    cluster.inject("ctx.prefill", "delay", ms=1000, count=1)
    replies = burst(cluster.coordinator)
    assert {reply.status for reply in replies} == {200, 429}
    refusal = next(reply for reply in replies if reply.status == 429)
    assert f"the gens take {FILES // 2} requests" in refusal.error["message"]
    cluster.wait_clean()


def test_a_worker_that_is_sent_more_names_the_limit(cluster):
    cluster.inject("ctx.prefill", "delay", ms=1000, count=1)
    replies = burst(cluster.ctx[0])
    assert {reply.status for reply in replies} == {200, 429}
    assert all("ulimit -n" in reply.error["message"] for reply in replies if reply.status == 429)


def test_idle_connections_give_way_to_new_ones(cluster):
    with ExitStack() as kept_open:
        for _ in range(FILES):
            connection = HTTPConnection("127.0.0.1", cluster.gen[0].port, timeout=30)
            kept_open.enter_context(closing(connection)).request("GET", "/health")
            assert connection.getresponse().status == 200
