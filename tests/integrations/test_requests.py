"""However a request goes, vLLM gets its blocks back exactly once."""

from types import SimpleNamespace

import pytest

from tests.integrations.engines import adapter, checkpoint, request

ABORTED = SimpleNamespace(name="FINISHED_ABORTED")


def test_an_idle_engine_steps_until_an_uncollected_lease_has_ended(start):
    ctx = start("ctx", kv_transfer_timeout_ms=50, max_lease_ms=60_000)

    ctx.prefill(20, [1, 2])

    assert ctx.run() == [("prefill", True)]
    assert ctx.scheduler.step({}).counts.blocks["held"] == 0


def test_a_lease_that_ends_during_prefill_is_handed_back_only_after_it(start):
    ctx, gen = start("ctx"), start("gen")
    first = ctx.prefill(20, [1, 2], transfer_id="twice")
    gen.admit(request("decode", 20, first), [1, 2])
    assert (gen.run(), ctx.run()) == ([("decode", True)], [("prefill", True)])
    again = request("again", 20, {"do_remote_decode": True, "transfer_id": "twice"})

    ctx.admit(again, [3, 4])
    assert ctx.run() == []
    ctx.scheduler.finished(again, ([3, 4],))

    assert ctx.run() == [("again", True)]


def test_an_aborted_prefill_leases_nothing(start):
    ctx = start("ctx")
    prefill = request("prefill", 20, {"do_remote_decode": True}, status=ABORTED)
    ctx.admit(prefill, [1, 2])

    assert ctx.scheduler.finished(prefill, ([1, 2],)) == (False, None)

    assert ctx.run() == []


@pytest.mark.parametrize("refused", [False, True])
def test_a_request_that_the_decoder_never_runs_releases_its_lease(start, refused):
    ctx, gen = start("ctx"), start("gen")
    decode = request("decode", 20, ctx.prefill(20, [1, 2]), abort_immediately=refused)
    gen.scheduler.arrive(decode)

    gen.scheduler.finished(decode, ([],))

    assert gen.run() == []
    assert ctx.run() == [("prefill", True)]  # its timeout is later than `run` waits


def test_a_load_is_asked_for_once(start):
    ctx, gen = start("ctx"), start("gen")
    decode = request("decode", 20, ctx.prefill(20, [1, 2]))
    gen.admit(decode, [1, 2])

    assert gen.scheduler.tokens_to_load(decode, 0) == 0  # as after a preemption


@pytest.mark.parametrize(
    "difference",
    [
        {"cache_salt": "salt"},
        {"lora_request": adapter("sql", "content")},
        {"mm_features": [SimpleNamespace(identifier="image")]},
        {"prompt_embeds": object()},
    ],
)
def test_equal_tokens_with_other_kv_are_refused(start, difference):
    ctx, gen = start("ctx"), start("gen")

    params = ctx.prefill(20, [1, 2]) | {"shared": False}
    gen.admit(request("decode", 20, params, **difference), [1, 2])

    assert gen.run() == [("decode", False)]


def test_nonsense_in_kv_transfer_params_fails_the_load_and_not_the_engine(start):
    gen = start("gen")
    for tickets in None, [], "x", [{}], [None], [{"transfer_id": 1}, 2]:
        gen.admit(request("decode", 20, {"do_remote_prefill": True, "tickets": tickets}), [1, 2])
        assert gen.run() == [("decode", False)]

    params = start("ctx").prefill(20, [1, 2], transfer_id=["no id"], request_id={"a": 1})
    gen.admit(request("decode", 20, params), [1, 2])
    assert gen.run() == [("decode", True)]


def test_one_choice_collects_a_shared_ticket_while_the_others_wait(start):
    ctx, gen = start("ctx"), start("gen")
    params = ctx.prefill(20, [1, 2])
    first, second, late = (request(name, 20, params) for name in ("first", "second", "late"))
    for choice in first, second:
        gen.scheduler.arrive(choice)
    assert [gen.scheduler.tokens_to_load(choice, 0) for choice in (first, second)] == [20, None]

    gen.scheduler.allocated(first, SimpleNamespace(get_block_ids=lambda: [[1, 2]]), 20)
    assert gen.scheduler.tokens_to_load(second, 0) is None
    assert gen.run() == [("first", True)]

    gen.scheduler.arrive(late)
    assert [gen.scheduler.tokens_to_load(choice, 16) for choice in (second, late)] == [0, 0]


def test_each_prompt_of_a_batch_takes_its_own_ticket_or_is_computed(start):
    ctx, gen = start("ctx"), start("gen")
    one = ctx.prefill(20, [1, 2])
    longer = request("longer", 21, {"do_remote_decode": True})
    ctx.admit(longer, [3, 4])
    _, other = ctx.scheduler.finished(longer, ([3, 4],))
    ctx.step()
    both = one | {name: one[name] + other[name] for name in ("tickets", "digests")}

    for tokens in 21, 22, 20:
        gen.admit(request(f"of {tokens}", tokens, both), [tokens, tokens - 10])

    assert sorted(gen.run()) == [("of 20", True), ("of 21", True)]


@pytest.mark.parametrize("difference", ["weights", "adapter", "settings"])
def test_a_ticket_is_only_for_a_server_that_would_compute_the_same_kv(start, difference, caplog):
    ctx = start("ctx")
    gen = start("gen", kv_settings={"rope_type": "yarn"} if difference == "settings" else {})
    params = ctx.prefill(20, [1, 2], adapter=adapter("sql", "one"))
    list(gen.weights.loading(checkpoint(difference == "weights")))
    theirs = adapter("sql", "other" if difference == "adapter" else "one")
    gen.weights.begin_step(is_paused=False, was_empty=True, is_empty=True)

    gen.admit(request("decode", 20, params, lora_request=theirs), [1, 2])

    assert gen.run() == [("decode", False)]
    assert "other weights or settings" in caplog.text


def test_a_prefill_during_which_the_weights_change_lends_nothing(start):
    ctx, gen = start("ctx"), start("gen")
    ctx.admit(prefill := request("prefill", 20, {"do_remote_decode": True}), [1, 2])
    list(ctx.weights.loading(checkpoint(1)))
    _, params = ctx.scheduler.finished(prefill, ([1, 2],))
    assert ctx.run() == [("prefill", True)]

    gen.admit(request("decode", 20, params), [1, 2])

    assert gen.run() == [("decode", False)]


def test_a_paused_decoder_holds_no_lease_and_later_computes_the_prompt(start):
    ctx, gen = start("ctx"), start("gen")
    gen.scheduler.arrive(decode := request("decode", 20, ctx.prefill(20, [1, 2])))
    gen.step()

    gen.is_paused = True

    assert (gen.run(), ctx.run()) == ([], [("prefill", True)])
    assert gen.scheduler.tokens_to_load(decode, 0) == 0


def test_of_a_requests_siblings_only_the_one_whose_ticket_is_sent_holds_a_lease(start):
    ctx, ids = start("ctx"), [f"{n}_cmpl-mine-1-{p}-0123abc{p}" for p in (0, 1) for n in (0, 1)]
    siblings = [request(key, 20, {"do_remote_decode": True}) for key in ids]
    for sibling in siblings:
        ctx.admit(sibling, [1, 2])

    kept, params = zip(*(ctx.scheduler.finished(s, ([1, 2],)) for s in siblings), strict=True)

    assert kept == (True, False, False, False)
    assert params == (params[0], params[0], None, None)


@pytest.mark.parametrize(("by_ctx", "by_gen", "counted"), [(0, 0, 0), (16, 0, 16), (0, 16, 16)])
def test_usage_counts_as_cached_only_what_a_server_had(start, by_ctx, by_gen, counted):
    params = start("ctx").prefill(20, [1, 2]) | {"cached_tokens": [by_ctx]}
    stats = SimpleNamespace(num_local_cached_tokens=by_gen, num_cached_tokens=20)

    start("gen").admit(request("decode", 20, params, prefill_stats=stats), [1, 2], cached=by_gen)

    assert stats.num_cached_tokens == counted


def test_an_order_that_raises_ends_the_engine_and_hangs_nobody(start, monkeypatch):
    monkeypatch.setattr("kvrelay.integrations.vllm.worker.layout.Cache.tables", lambda *_: 1 / 0)
    ctx = start("ctx")
    ctx.prefill(20, [1, 2])

    with pytest.raises(ZeroDivisionError):
        ctx.run()
