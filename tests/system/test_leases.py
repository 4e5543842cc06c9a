"""The timeout here is ten minutes, so whatever comes clean was released by someone who knew."""

import pytest

from kvrelay.testing import wait_until
from tests.system.support import (
    count,
    fresh_prompt,
    generation_leg,
    held,
    pool,
    stall_mid_transfer,
    timeout_ms,
)

CTX_TOKENS, GEN_TOKENS = 512, 256
EOS = 256

pytestmark = pytest.mark.kvrelay(
    max_retries=0,
    context_servers=pool(CTX_TOKENS),
    generation_servers=pool(GEN_TOKENS),
    **timeout_ms(600_000),
)


def test_a_request_that_gen_refuses_is_released_on_ctx(cluster):
    before = count(cluster.ctx[0], "cancelled")
    reply = cluster.complete(fresh_prompt(GEN_TOKENS + 50))
    assert reply.status == 400
    assert str(GEN_TOKENS) in reply.error["message"]
    cluster.wait_clean()
    assert count(cluster.ctx[0], "cancelled") == before + 1


@pytest.mark.parametrize(
    "point", ["ctx.prefill", "coordinator.handoff", "gen.pull", "ctx.chunk", "gen.decode"]
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_both_pools(cluster, point, stream):
    cluster.inject(point, "delay", ms=600_000, count=1)
    call = cluster.coordinator.send(fresh_prompt(100), stream=stream)
    wait_until(lambda: cluster.fired(point))
    assert not all(worker.is_clean() for worker in cluster.workers)
    call.disconnect()
    cluster.wait_clean()


def test_an_overloaded_cluster_whose_clients_all_leave_comes_clean(cluster):
    cluster.inject("gen.decode", "delay", ms=600_000)
    calls = [cluster.coordinator.send(fresh_prompt(100)) for _ in range(60)]
    wait_until(lambda: all(w.stats()["sequences"]["waiting"] for w in cluster.workers))
    for call in calls:
        call.disconnect()
    wait_until(lambda: not any(w.stats()["sequences"]["waiting"] for w in cluster.workers))
    cluster.wait_clean()


def test_a_leased_block_is_never_evicted(cluster):
    prompt = fresh_prompt(200)
    ticket = cluster.context_only(prompt)
    for _ in range(8):  # three pools' worth
        cluster.reference(fresh_prompt(200))
    assert cluster.generation_only(prompt, ticket).tokens == cluster.reference(prompt).tokens


def test_an_aborted_transfers_late_bytes_never_reach_the_next_request(cluster):
    """Gen's pool fits one request, so the second gets the very blocks of the first."""
    (ctx,), (gen,) = cluster.ctx, cluster.gen
    first, second = fresh_prompt(200), fresh_prompt(200)
    expected = cluster.reference(second).tokens
    tickets = [cluster.context_only(prompt) for prompt in (first, second)]
    cluster.inject("ctx.chunk", "delay", ms=300, count=1)
    aborted = gen.send(first, **generation_leg(tickets[0]))
    wait_until(lambda: cluster.fired("ctx.chunk"))
    ctx.freeze()
    aborted.disconnect()
    wait_until(lambda: all(t["transfer_id"] != tickets[0]["transfer_id"] for t in gen.transfers()))
    call = gen.send(second, **generation_leg(tickets[1]))
    wait_until(lambda: held(gen), "the second request to reserve")
    ctx.thaw()
    assert call.reply().tokens == expected


def test_requests_that_fit_only_singly_take_turns_and_one_that_never_fits_is_refused(cluster):
    prompts = [fresh_prompt(length) for length in (200, 110, 200, 110)]
    lengths = [20, 60, 20, 60]
    expected = [
        cluster.reference(p, max_tokens=n).tokens for p, n in zip(prompts, lengths, strict=True)
    ]
    cluster.inject("gen.decode", "delay", ms=200, count=1)
    calls = [
        cluster.coordinator.send(p, max_tokens=n) for p, n in zip(prompts, lengths, strict=True)
    ]
    assert cluster.complete(fresh_prompt(CTX_TOKENS + 1)).status == 400
    assert cluster.complete(fresh_prompt(30), max_tokens=GEN_TOKENS).status == 400
    assert [call.reply().tokens for call in calls] == expected


@pytest.mark.parametrize(
    "change",
    [{"transfer_id": "made-up"}, {"epoch": "made-up"}, {"timeout_ms": 1}, {"signature": ""}],
    ids=lambda change: next(iter(change)),
)
def test_an_altered_ticket_is_refused_and_spoils_nothing(cluster, change):
    prompt, (gen,) = fresh_prompt(100), cluster.gen
    ticket, before = cluster.context_only(prompt), count(gen, "failed")
    reply = cluster.generation_only(prompt, {**ticket, **change})
    assert (reply.status, reply.code) == (502, "kv_transfer_failed")
    assert count(gen, "failed") == before + 1
    assert cluster.generation_only(prompt, ticket).tokens == cluster.reference(prompt).tokens


def test_a_ticket_works_once_and_only_for_its_own_prompt_and_salt(cluster):
    prompt, (gen,) = fresh_prompt(100), cluster.gen
    ticket, before = cluster.context_only(prompt), count(gen, "failed")
    assert cluster.generation_only(fresh_prompt(100), ticket).status == 502
    assert cluster.generation_only(prompt, ticket, cache_salt="other").status == 502
    assert cluster.generation_only(prompt, ticket).tokens == cluster.reference(prompt).tokens
    assert "used" in cluster.generation_only(prompt, ticket).error["message"]
    assert count(gen, "failed") == before + 3


def test_a_lease_can_be_listed_and_deleted_twice(cluster):
    prompt, (ctx,) = fresh_prompt(96), cluster.ctx
    ticket = cluster.context_only(prompt, request_id="mine")
    (lease,) = ctx.transfers()
    assert (lease["request_id"], lease["blocks"]) == ("mine", 6)
    for _ in range(2):
        ctx.delete(f"/transfers/{ticket['transfer_id']}").ok()
        assert ctx.is_clean()
    assert cluster.generation_only(prompt, ticket).status == 502


def test_a_delete_holds_even_if_it_overtakes_the_prefill(cluster):
    (ctx,) = cluster.ctx
    ctx.delete("/transfers/early").ok()
    params = {"request_type": "context_only", "transfer_id": "early"}
    assert ctx.complete(fresh_prompt(96), disaggregated_params=params).status == 502
    assert ctx.is_clean()


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_ends_with_its_first_token(cluster, stream):
    prompt = fresh_prompt(50)
    (first,) = cluster.reference(prompt, max_tokens=1).tokens
    for fields, reason in ({"max_tokens": 1}, "length"), ({"stop_token_ids": [first]}, "stop"):
        expected = cluster.reference(prompt, **fields)
        reply = cluster.complete(prompt, stream=stream, **fields)
        assert (reply.text, reply.finish_reason) == (expected.text, reason)
        cluster.wait_clean()


def test_an_answer_whose_first_token_ends_the_sequence(cluster):
    def up_to_eos():
        prompt = fresh_prompt(20)
        tokens = cluster.reference(prompt, max_tokens=200).tokens
        return EOS in tokens and prompt + tokens[: tokens.index(EOS)]

    prompt = wait_until(up_to_eos, "the model to end a sequence", timeout=120)
    for stream in False, True:
        reply = cluster.complete(prompt, ignore_eos=False, stream=stream)
        assert (reply.text, reply.finish_reason) == ("", "stop")
        cluster.wait_clean()


def test_a_stream_has_each_token_one_finish_one_usage_and_one_terminator(cluster):
    prompt = fresh_prompt(50)
    expected = cluster.reference(prompt, max_tokens=20)
    usage = {"include_usage": True}
    reply = cluster.complete(prompt, max_tokens=20, stream=True, stream_options=usage)
    *chunks, last, terminator = reply.events
    assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
    reasons = [choice["finish_reason"] for chunk in chunks for choice in chunk["choices"]]
    assert reasons == [None] * (len(reasons) - 1) + ["length"]
    assert not any(chunk.get("usage") for chunk in chunks)
    assert (last["choices"], last["usage"]["total_tokens"], terminator) == ([], 70, "[DONE]")


def test_the_reported_copy_time_leaves_out_queueing_and_decoding(cluster):
    cluster.inject("gen.decode", "drop", request_id="hog")
    hog = cluster.coordinator.send(fresh_prompt(200), request_id="hog")
    wait_until(lambda: cluster.fired("gen.decode"))
    cluster.inject("gen.decode", "delay", ms=500, count=1)
    (gen,) = cluster.gen

    def seconds_on_the_link():
        (link,) = gen.stats()["links"]
        return link["bytes"] / link["gbps"] / 1e9

    before = seconds_on_the_link()
    call = cluster.coordinator.send(fresh_prompt(200), return_timings=True)
    wait_until(lambda: any(t["age_ms"] > 500 for t in gen.transfers()), "it to have queued")
    hog.disconnect()
    timings = call.reply().ok().body["choices"][0]["timings"]
    assert timings["transfer_ms"] < min(timings["gen_queue_ms"], timings["decode_ms"])
    assert 1000 * (seconds_on_the_link() - before) == pytest.approx(
        timings["transfer_ms"], abs=0.01
    )


def test_gen_reclaims_an_aborted_transfer_whose_ctx_then_dies(cluster):
    call, ctx, gen = stall_mid_transfer(cluster, fresh_prompt(200))
    ctx.freeze()
    call.disconnect()
    ctx.kill()
    wait_until(gen.is_clean)
    ctx.restart()


def test_a_gen_that_dies_after_the_prefill_leaves_a_clear_error_and_a_clean_ctx(cluster):
    (ctx,), (gen,) = cluster.ctx, cluster.gen
    cluster.inject("gen.pull", "kill")
    reply = cluster.complete(fresh_prompt(100))
    assert reply.status in (502, 503)
    assert gen.url.removeprefix("http://") in reply.error["message"]
    wait_until(ctx.is_clean)
    wait_until(lambda: cluster.complete(fresh_prompt(10)).status == 503)
    assert cluster.coordinator.get("/health").status == 503
    gen.restart()
