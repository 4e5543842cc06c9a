from kvrelay.coordinator.observe.outcomes import LastMinute


def test_a_minute_is_counted_whole_and_then_forgotten():
    minute = LastMinute()
    for tenth in range(2000):
        minute.count("ok", attempts=1 + tenth % 2, now=tenth / 10)
    minute.count("kv_transfer_timeout", attempts=3, now=200)
    seen = minute.read(now=200)
    assert (seen.ok, seen.retried, seen.errors) == (600, 300, {"kv_transfer_timeout": 1})
    assert not seen.are_failing
    assert minute.read(now=260).are_failing
    assert minute.read(now=261).total == 0


async def test_what_is_turned_away_before_routing_is_counted_for_vllm_too(stage):
    await stage.start_vllm()
    assert (await stage.complete(kv_transfer_params={"a": 1})).status == 400
    assert (await stage.post("/v1/embeddings", {})).status == 404
    assert (await stage.complete()).status == 200
    outcomes = await stage.get("/outcomes")
    assert (outcomes["ok"], outcomes["errors"]) == (1, {"invalid_request": 1, "not_found": 1})
    assert len(await stage.get("/perf_metrics?failed=1")) == 2
    assert len(await stage.get("/perf_metrics")) == 1
