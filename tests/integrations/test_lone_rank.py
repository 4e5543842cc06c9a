"""A lone rank in the scheduler's process hands off without waiting for a step."""

from types import SimpleNamespace

import pytest

from kvrelay.integrations.vllm.worker.lone import LoneRank
from kvrelay.testing import wait_until
from tests.integrations.engines import request


def joined(engine, on_update=lambda: None):
    """Returns what takes a step's output in, and gives what the scheduler was told."""

    def update(step, output):
        on_update()
        return output.kv_connector_output

    def take_output():
        told = SimpleNamespace(kv_connector_worker_meta=SimpleNamespace())
        step = SimpleNamespace(total_num_scheduled_tokens=0)
        return scheduler.update_from_output(step, SimpleNamespace(kv_connector_output=told))

    scheduler = SimpleNamespace(update_from_output=update)
    engine.leader.join(scheduler, engine.scheduler)
    return take_output


@pytest.mark.parametrize("tokens", [20, 21])
def test_a_load_ends_with_no_step_after_the_prefills(start, tokens):
    ctx, gen = start("ctx", leader=LoneRank), start("gen", leader=LoneRank)
    ctx.admit(prefill := request("prefill", 20, {"do_remote_decode": True}), [1, 2])
    ending = [lambda: ctx.scheduler.finished(prefill, ([1, 2],))]
    ctx_output, gen_output = joined(ctx, lambda: ending and ending.pop()()), joined(gen)
    params = ctx.scheduler._requests.by_key["prefill"].reply | {"shared": False}
    gen.admit(request("decode", tokens, params), [3, 4])

    ctx_output()

    told = wait_until(lambda: "decode" in (told := gen_output()).finished_recving and told)
    assert told.failed_recving == (set() if tokens == 20 else {"decode"})
    assert told.kv_connector_worker_meta.payloads.keys() == {"decode"} - told.failed_recving
    if not told.failed_recving:  # another prompt's pull leaves the lease alone
        assert wait_until(lambda: ctx_output().finished_sending) == {"prefill"}
