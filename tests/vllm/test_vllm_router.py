"""vllm-router, in the coordinator's place, as docs/vllm.md sets it up."""

import pytest

from kvrelay.testing import wait_until
from tests.builtin.worker.test_vllm_router import router  # noqa: F401
from tests.vllm.servers import fresh_prompt, loaded_tokens


@pytest.mark.parametrize(("prompts", "n"), [(1, 1), (1, 2), (2, 1), (3, 2)])
def test_all_choices_are_answered_and_no_lease_is_left(cluster, router, prompts, n):  # noqa: F811
    (ctx, *_), (gen, *_) = cluster.ctx, cluster.gen
    texts = [bytes(fresh_prompt(100)).decode() for _ in range(prompts)]
    body = {"prompt": texts if prompts > 1 else texts[0], "n": n, "top_k": 1, "max_tokens": 6}
    before, loaded = ctx.stats()["transfers"], loaded_tokens(gen)

    choices = router.post("/v1/completions", body).ok().body["choices"]

    alone = cluster.gen[1].post("/v1/completions", body).body["choices"]
    assert [choice["text"] for choice in choices] == [choice["text"] for choice in alone]
    cluster.wait_clean()
    counts = {kind: ctx.stats()["transfers"][kind] - before[kind] for kind in before}
    assert (counts["completed"], counts["timed_out"], counts["cancelled"]) == (1, 0, 0)
    wait_until(lambda: loaded_tokens(gen) - loaded >= 99, "vLLM to count the load")
