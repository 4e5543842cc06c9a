import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.builtin.model.batch import Batch, Row, Score, TokenRequest
from kvrelay.core.layout import BlockTable, GroupLayout
from kvrelay.core.sampling import SamplingParams
from kvrelay.testing.models import FAMILIES, tiny_model
from tests.builtin.engine.driver import GREEDY, generate, generate_ids, random_prompts, running
from tests.reference import reference_tokens

PROMPTS = random_prompts(1, 7, 8, 9, 26, 70)

# Each has something that the usual families lack.
UNUSUAL = {
    # Its window is in the mask alone.
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    # Attention sinks.
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 4},
    # Latent attention, whose values are narrower than its keys.
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_greedy_output_equals_generate(tmp_path, family, device):
    model = tiny_model(tmp_path, family, **UNUSUAL.get(family, {}))
    with running(model, device=device, max_batch_size=8) as runner:
        assert generate_ids(runner, PROMPTS, 8) == reference_tokens(model, PROMPTS, 8)


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_equal_generate(model):
    from transformers import AutoTokenizer

    texts = ["The", "A lighthouse keeper wrote in the log, on the third night of the storm, that"]
    prompts = AutoTokenizer.from_pretrained(model)(texts).input_ids
    with running(model, cache={"max_tokens": 128}) as runner:
        assert generate_ids(runner, prompts, 8, chunk=5) == reference_tokens(model, prompts, 8)


def test_chunks_may_end_anywhere(tmp_path, device):
    model = tiny_model(tmp_path, "gemma")
    expected = reference_tokens(model, PROMPTS, 3)
    with running(model, device=device, max_batch_size=8) as runner:
        for chunk in (1, 2, 7, 8, 9, 23, 24, 25, 69, 70):
            assert generate_ids(runner, PROMPTS, 3, chunk=chunk) == expected


def test_layers_are_grouped_by_window(tmp_path):
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    model = tiny_model(tmp_path, "gemma", num_hidden_layers=3, layer_types=layer_types)
    with running(model) as runner:
        assert runner.layout.groups == (GroupLayout(1, 2, 16), GroupLayout(2, 2, 16, window=24))
    with running(model, cache={"max_attention_window": [100, 10]}) as runner:
        assert [(g.layers, g.window) for g in runner.layout.groups] == [(1, 10), (2, 24)]
    with running(model, cache={"max_attention_window": [4096]}) as runner:
        assert [g.window for g in runner.layout.groups] == [None, 24]


def test_max_attention_window_acts_as_the_models_own(tmp_path, llama):
    windowed = tiny_model(tmp_path / "windowed", "mistral", sliding_window=10)
    unbounded = tiny_model(tmp_path / "unbounded", "mistral", sliding_window=None)
    expected = reference_tokens(windowed, PROMPTS, 6)
    assert expected != reference_tokens(unbounded, PROMPTS, 6)
    with running(unbounded, cache={"max_attention_window": [10]}) as runner:
        assert generate_ids(runner, PROMPTS, 6) == expected


def test_a_seeded_sample_is_the_same_in_any_batch(llama, device):
    params = SamplingParams(temperature=1.0, top_p=0.9, seed=7)
    with running(llama) as runner:
        alone = [generate_ids(runner, [p], 8, chunk=100, params=params)[0] for p in PROMPTS]
        assert alone != generate_ids(runner, PROMPTS, 8)
    with running(llama, device=device, max_batch_size=8) as runner:
        assert generate_ids(runner, PROMPTS, 8, chunk=5, params=params) == alone


def test_warm_up_and_padding_store_nothing(llama, device):
    with running(llama, device=device, max_batch_size=4) as runner:
        (pool,) = runner.pool.tensors
        assert not pool.any()
        runner.run(Batch([Row([5], 0, [BlockTable([block])]) for block in (3, 9, 4)]))
        assert pool.flatten(1).any(1).nonzero().flatten().tolist() == [3, 4, 9]


@pytest.mark.parametrize("table", [BlockTable([0]), BlockTable([0, 1], start=8)])
def test_a_table_that_misses_part_of_the_context_is_refused(llama, table):
    with running(llama) as runner, pytest.raises(ValueError, match="does not cover"):
        runner.run(Batch([Row([1, 2], 7, [table])]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_half_precision_stays_near_float32(tmp_path, family, dtype):
    model = tiny_model(tmp_path, family, initializer_range=0.1)
    forced = SamplingParams(logit_bias={65: 1000.0}, logprobs=0)
    prompts = random_prompts(1, 40, 300)

    def logprobs(**settings):
        with running(model, max_batch_size=4, **settings) as runner:
            outputs = generate(runner, prompts, 5, chunk=150, params=forced)
        return torch.tensor([[token.logprob for token in output] for output in outputs])

    torch.testing.assert_close(logprobs(device="cuda", dtype=dtype), logprobs(), atol=0.1, rtol=0)


@pytest.mark.gpu
def test_decoding_replays_a_graph(llama, monkeypatch):
    with running(llama, device="cuda", enable_cuda_graphs=False) as runner:
        expected = generate_ids(runner, PROMPTS, 8, chunk=100)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    with running(llama, device="cuda") as runner:
        assert generate_ids(runner, PROMPTS, 8, chunk=100) == expected
    assert len(replays) == 7


def test_prompts_are_scored_in_a_batch_with_rows_that_are_not(llama, device):
    prompts = random_prompts(9, 5, 12)
    reference = AutoModelForCausalLM.from_pretrained(llama)(torch.tensor([prompts[2]])).logits
    expected = reference[0, :-1].log_softmax(-1)[range(11), prompts[2][1:]].tolist()

    def row(index, start, end, scored):
        tokens, table = prompts[index], BlockTable([2 * index, 2 * index + 1], 0)
        sample = TokenRequest(GREEDY, tokens, len(tokens)) if end == len(tokens) else None
        score = Score(tokens[start + 1 : end + 1], 1) if scored else None
        return Row(tokens[start:end], start, [table], sample, score)

    with running(llama, device=device, max_batch_size=4) as runner:
        first = runner.run(Batch([row(0, 0, 8, False), row(2, 0, 6, True), row(1, 0, 5, False)]))
        single = runner.run(Batch([row(2, 6, 7, True)]))  # on a GPU, through a CUDA graph
        last = runner.run(Batch([row(2, 7, 12, True), row(0, 8, 9, False)]))
    scores, picks = [*first[:6], *single, *last[:4]], [last[5], first[6], last[4]]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)
    assert [[pick.token_id] for pick in picks] == reference_tokens(llama, prompts, 1)
