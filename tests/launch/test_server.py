"""What a server that has exited is reported to have said."""

from kvrelay.launch.server import last_words


def test_the_root_cause_comes_with_the_last_lines():
    cause = "ValueError: the cache does not fit"
    frames = [f'  File "engine.py", line {number}' for number in range(60)]
    last = "RuntimeError: Engine core initialization failed. See root cause above."
    log = ["loading", f"(EngineCore pid=7) ERROR [core.py:9] {cause}", cause, *frames, last]
    assert last_words("\n".join(log)).splitlines() == [cause, *frames[-19:], last]
