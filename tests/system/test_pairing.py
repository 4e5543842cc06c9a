"""Workers that differ: in ways that a hand-off converts, and in ways that it must refuse."""

import itertools

import pytest

from kvrelay.testing import Cluster, default_model, wait_until
from tests.system.support import fresh_prompt, generation_leg, pool

SIZES = 16, 32, 128
CHUNKS = 24, 50, 100  # none ends on a block


@pytest.fixture(scope="module")
def mixed():
    """A ctx and a gen of each block size, and one more gen for tests to replace."""
    ctx = [{**pool(2048, n), "max_num_tokens": c} for n, c in zip(SIZES, CHUNKS, strict=True)]
    with Cluster(ctx=ctx, gen=[*(pool(2048, size) for size in SIZES), {}]) as cluster:
        yield cluster
        cluster.wait_clean()


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_every_block_size_hands_off_to_every_other(mixed, style):
    params = {"request_type": "context_only", "schedule_style": style}
    prompts = [fresh_prompt(size + offset) for size in SIZES for offset in (-1, 0, 1)]
    expected = [mixed.reference(prompt, max_tokens=4).tokens for prompt in prompts]
    for ctx, gen in itertools.product(mixed.ctx, mixed.gen[:-1]):
        fields = {"max_tokens": 4, "cache_salt": f"{ctx.name} {gen.name}"}
        legs = [ctx.send(prompt, disaggregated_params=params, **fields) for prompt in prompts]
        calls = [
            gen.send(prompt, **generation_leg(leg.reply().ticket), **fields)
            for prompt, leg in zip(prompts, legs, strict=True)
        ]
        assert [call.reply().tokens for call in calls] == expected, fields
    assert [gen.stats()["tokens"]["prefilled"] for gen in mixed.gen[:-1]] == [0, 0, 0]


@pytest.mark.parametrize(
    ("field", "difference"),
    [
        ("dtype", lambda: {"dtype": "bfloat16"}),
        ("model", lambda: {"model": str(default_model(seed=1))}),
        ("layers", lambda: {"model": str(default_model(num_hidden_layers=3))}),
    ],
)
def test_a_mismatched_gen_is_refused_by_field_and_the_others_serve(mixed, field, difference):
    odd, prompt = mixed.gen[-1], fresh_prompt(50)
    odd.restart(**{"dtype": "float32", "model": str(default_model()), **difference()})
    ticket = mixed.context_only(prompt)
    reply = mixed.generation_only(prompt, ticket, on=odd)
    assert reply.status == 502
    assert field in reply.error["message"]
    assert mixed.generation_only(prompt, ticket).tokens == mixed.reference(prompt).tokens

    wait_until(lambda: any(field in (member["problem"] or "") for member in mixed.members()))
    assert [mixed.complete(prompt).ok().attempts for _ in range(6)] == [1] * 6
