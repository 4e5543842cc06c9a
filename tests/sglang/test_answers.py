"""Through the coordinator, a client gets a plain server's reply."""

import pytest

from kvrelay.testing import wait_until
from tests.sglang.kinds import CHAT, GENERATE, KINDS, completion, essence, generate
from tests.sglang.servers import PAGE, SECRET, fresh_prompt


@pytest.mark.parametrize("kind", KINDS)
def test_kind(cluster, plain, kind):
    reply, expected = (server.post(*KINDS[kind]) for server in (cluster.coordinator, plain))
    assert essence(reply) == essence(expected)
    assert (reply.status == 400) == kind.startswith("bad: ")


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (completion(bootstrap_host="127.0.0.1"), "bootstrap_host is for the coordinator"),
        (generate(text="a", bootstrap_room=1), "bootstrap_room is for the coordinator"),
        (completion(echo=True, logprobs=1), "echo with logprobs"),
        (completion(logprobs=129), "logprobs above 128"),
        (completion(return_hidden_states=True), "return_hidden_states"),
        (completion(n=129), "128 choices"),
        (completion(["text", [1, 2]]), "prompts of one kind"),
        (generate(text="a", return_logprob=True, logprob_start_len=0), "logprob_start_len"),
        (generate(text=["a", "b"]), "several prompts"),
        (generate({"n": 2}, text="a"), "or choices"),
    ],
)
def test_what_a_hand_off_cannot_serve_is_refused_by_name(cluster, request_, cause):
    reply = cluster.coordinator.post(*request_)
    assert reply.status == 400
    assert cause in reply.error["message"]


def test_choices_cannot_multiply_a_large_body(cluster):
    reply = cluster.coordinator.post(*completion("x" * 100_000, n=128))
    assert (reply.status, "max_body_bytes" in reply.error["message"]) == (413, True)


@pytest.mark.parametrize("path", [CHAT, GENERATE])
def test_a_header_cannot_set_a_room(cluster, path):
    reply = cluster.coordinator.post(path, {}, headers={"X-Override-Bootstrap-Room": "1"})
    assert (reply.status, "for the coordinator" in reply.error["message"]) == (400, True)


def test_a_later_turn_is_indexed_and_moves_only_what_gen_lacks(cluster, plain):
    def moved(prompt):
        reply = cluster.complete(prompt, return_timings=True).ok()
        assert reply.tokens == plain.complete(prompt).tokens
        return reply.body["choices"][0]["timings"]["transfer_bytes"]

    def indexed():
        return [member["indexed_blocks"] for member in cluster.members()]

    for server in cluster.workers:
        server.post("/flush_cache").ok()
    wait_until(lambda: indexed() == [0, 0], "the caches to be empty")
    page_bytes = moved(first := fresh_prompt(20 * PAGE)) / 20
    wait_until(lambda: indexed() == [20, 20], "both caches to be indexed")
    assert moved(first + fresh_prompt(2 * PAGE)) == 2 * page_bytes
    metrics = cluster.coordinator.get("/metrics").body
    hits = [line for line in metrics.splitlines() if "hit_tokens_total{" in line]
    assert [float(line.split()[-1]) >= 20 * PAGE for line in hits] == [True, True]


def test_chunks_move_during_prefill(cluster):
    def is_hidden():
        reply = cluster.complete(fresh_prompt(1000), return_timings=True).ok()
        timings = reply.body["choices"][0]["timings"]
        return timings["after_prefill_ms"] < timings["transfer_ms"]

    wait_until(is_hidden, "a transfer that began before its prefill ended")


def test_the_servers_need_the_secret_and_do_not_show_it(cluster):
    for server in cluster.workers:
        assert server.get("/server_info", headers={"Authorization": "Bearer no"}).status == 401
        assert SECRET not in server.log()
