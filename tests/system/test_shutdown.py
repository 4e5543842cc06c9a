import signal

from kvrelay.testing import wait_until
from tests.system.support import fresh_prompt, generation_leg, timeout_ms


def answers(server):
    try:
        return server.get("/live").status == 200
    except ConnectionError:
        return False


def test_sigterm_exits_0_while_connecting_idle_or_starting(start_kvrelay):
    cluster = start_kvrelay(drain_timeout_ms=300, **timeout_ms(600_000))
    (ctx,), (gen,) = cluster.ctx, cluster.gen
    prompt = fresh_prompt(100)
    ticket = cluster.context_only(prompt)
    ctx.freeze()
    call = gen.send(prompt, **generation_leg(ticket))
    wait_until(gen.transfers, "gen to dial")
    assert gen.terminate() == 0
    assert call.reply().status in (502, 503)

    ctx.thaw()
    assert ctx.terminate() == 0  # with a lease that nobody will collect, and a half-made link
    assert cluster.coordinator.terminate() == 0

    gen.start()
    wait_until(lambda: answers(gen))
    gen.signal(signal.SIGTERM)
    assert gen.wait_exit() == 0
    assert "Traceback" not in cluster.logs(1000)
