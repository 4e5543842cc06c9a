import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.builtin.openai.jobs import make_jobs
from kvrelay.builtin.openai.requests import ChatRequest, CompletionRequest, parse_request
from kvrelay.core.errors import BadRequest
from kvrelay.core.handoff import ContextLeg, GenerationLeg
from kvrelay.core.sampling import SamplingDefaults, SamplingParams
from kvrelay.core.ticket import Ticket

TICKET = {"transfer_id": "t", "epoch": "e", "host": "127.0.0.1", "port": 9, "timeout_ms": 5}
HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


async def jobs_of(**body):
    async def tokenize(request):
        return [1, 2, 3]

    shape = ChatRequest if "messages" in body else CompletionRequest
    request = parse_request(json.dumps(body).encode(), shape)
    return await make_jobs(request, "id", tokenize)


async def sampling_of(**body):
    return (await jobs_of(**body))[0].sampling(max_seq_len=100, vocab_size=50)


async def test_every_sampling_field_arrives():
    same = {"min_tokens": 2, "ignore_eos": True, "temperature": 0.5, "top_k": 4, "top_p": 0.9}
    same |= {"min_p": 0.1, "seed": -7, "presence_penalty": 1, "frequency_penalty": -1}
    same |= {"repetition_penalty": 1.2, "max_tokens": 9, "logprobs": 3}
    params = await sampling_of(
        prompt="x", stop=["a", ""], stop_token_ids=[4], logit_bias={"5": -100}, **same
    )
    assert params == SamplingParams(stop=("a",), stop_token_ids=(4,), logit_bias={5: -100}, **same)


async def test_defaults_are_openais_and_null_is_absent():
    nulls = dict.fromkeys([*CompletionRequest.__struct_fields__, "tools", "echo"])
    params = await sampling_of(**nulls | {"prompt": "x"})
    assert params == SamplingParams(max_tokens=16, temperature=1.0)
    assert (await sampling_of(messages=HELLO)).max_tokens == 97
    assert (await sampling_of(prompt=[1] * 95)).max_tokens == 5


async def test_a_models_defaults_yield_to_the_request_even_at_zero():
    defaults = SamplingDefaults(0.5, 7, 0.9, 0.1, 1.3, max_new_tokens=40)
    (silent,) = await jobs_of(messages=HELLO)
    assert silent.sampling(100, 50, defaults) == SamplingParams(
        max_tokens=40, temperature=0.5, top_k=7, top_p=0.9, min_p=0.1, repetition_penalty=1.3
    )
    own = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    (explicit,) = await jobs_of(messages=HELLO, max_tokens=60, **own)
    assert explicit.sampling(100, 50, defaults) == SamplingParams(max_tokens=60)


async def test_chat_has_its_own_names_for_length_and_logprobs():
    params = await sampling_of(
        messages=HELLO, max_tokens=9, max_completion_tokens=4, logprobs=True, top_logprobs=2
    )
    assert (params.max_tokens, params.logprobs) == (4, 2)
    assert (await sampling_of(messages=HELLO, logprobs=False)).logprobs is None


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**70]}, "prompt"),
        ({"prompt": [50]}, "token id 50"),
        ({"prompt": [1] * 100}, "maximum context length of 100"),
        ({"prompt": ["a"] * 65, "n": 2}, "128 choices"),
        ({"max_tokens": 98}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"50": 1}}, "logit_bias"),
        ({"stop_token_ids": [50]}, "stop_token_ids"),
        ({"cache_salt": "é" * 513}, "cache_salt"),
        ({"messages": HELLO, "echo": True}, "echo"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, r"tools\[0\]"),
        ({"messages": HELLO, "tools": [{"function": {"name": 'a"b'}}]}, "function.name"),
        ({"messages": HELLO, "tools": [TOOL, TOOL]}, "same name"),
        ({"messages": HELLO, "tools": [TOOL] * 513}, "512.*tools"),
        ({"messages": HELLO, "tool_choice": "required"}, "tools is empty"),
        ({"messages": HELLO, "tool_choice": TOOL}, "not in tools"),
        ({"messages": HELLO * 10_001}, "10000.*messages"),
        ({"guided_json": {}}, "guided_json"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"disaggregated_params": {"request_type": "generation_only"}}, "ticket"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, "0 tickets"),
        ({"disaggregated_params": {"request_type": "generation_only", **TICKET}, "n": 2}, "n=1"),
    ],
)
async def test_a_bad_field_is_refused_by_name(fields, named):
    with pytest.raises(BadRequest, match=named):
        await sampling_of(**{"prompt": "x"} | fields)


async def test_harmless_fields_are_ignored():
    extras = {"user": "u", "never_heard_of": [1], "echo": False, "best_of": 1, "tools": []}
    extras |= {"no_stop_trim": False, "skip_special_tokens": True, "return_hidden_states": False}
    assert await sampling_of(prompt="x", **extras) == await sampling_of(prompt="x")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 100_000],
    ids=range(6),
)
def test_a_body_that_is_no_json_object_is_refused(body):
    with pytest.raises(BadRequest):
        parse_request(body, CompletionRequest)


async def test_each_choice_is_a_job_with_its_own_seed():
    jobs = await jobs_of(prompt=[[7], [8, 9]], n=2, seed=2**63 - 1)
    assert [(job.index, job.tokens, job.request.seed, job.request.n) for job in jobs] == [
        (0, [7], 2**63 - 1, None),
        (1, [7], -(2**63), None),
        (2, [8, 9], 2**63 - 1, None),
        (3, [8, 9], -(2**63), None),
    ]


async def test_a_relayed_choice_has_the_index_and_the_seed_that_it_would_have_among_all():
    [job] = await jobs_of(prompt=[8], n=3, seed=5, relayed={"choice": 4, "created": 0, "model": ""})
    assert (job.index, job.request.seed) == (4, 6)


async def test_both_dialects_give_the_same_legs():
    async def legs(**fields):
        return [job.leg for job in await jobs_of(prompt="x", **fields)]

    ours = {"request_type": "generation_only", **TICKET}
    assert await legs(disaggregated_params=ours) == [GenerationLeg(Ticket(**TICKET))]
    assert await legs(disaggregated_params={"request_type": "context_only"}) == [ContextLeg()]
    assert await legs(kv_transfer_params={"do_remote_decode": True}) == [ContextLeg()]
    tickets = [TICKET, TICKET | {"transfer_id": "u"}]
    assert await legs(n=2, kv_transfer_params={"do_remote_prefill": True, "tickets": tickets}) == [
        GenerationLeg(Ticket(**ticket), resample_first_token=True) for ticket in tickets
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.sampled_from(CompletionRequest.__struct_fields__), VALUES)
async def test_any_value_in_any_field_is_served_or_refused(field, value):
    try:
        params = await sampling_of(**{"prompt": "x", field: value})
    except BadRequest:
        return
    assert params.min_tokens <= params.max_tokens < 100
