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
