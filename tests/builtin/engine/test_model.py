"""Loading: what is refused, dummy weights, and fingerprints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Mistral3Config, Mistral3ForConditionalGeneration
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.granite.modeling_granite import GraniteRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaModel

from kvrelay.builtin.model.fusion import fuse_norms
from kvrelay.builtin.model.model import Model
from kvrelay.builtin.model.runner import Runner
from kvrelay.core.errors import ConfigError
from kvrelay.core.sampling import SamplingDefaults
from kvrelay.testing.models import tiny_model
from tests.builtin.engine.driver import generate_ids, random_prompts, running, worker_config
from tests.reference import reference_tokens

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 64,
    "factor": 64.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(original, tmp_path):
    return shutil.copytree(original, tmp_path / "llama")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(folder, change):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def fingerprint(folder, device="cpu", **settings):
    return Model(worker_config(folder, **settings), torch.device(device)).fingerprint


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of"),
        (lambda folder: edit_config(folder, model_type="vit"), "vit is not a decoder-only"),
        (lambda folder: edit_config(folder, intermediate_size=96), "shape.*down_proj"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantized"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "header"),
        (lambda folder: edit_weights(folder, lambda w: w.pop("lm_head.weight")), "lacks.*lm_head"),
    ],
)
def test_a_model_that_cannot_load_is_named_with_the_cause(llama, spoil, cause):
    spoil(llama)
    with pytest.raises(ConfigError, match=f"cannot load the model '{llama}': .*{cause}"):
        Runner(worker_config(llama))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "it has conv layers"),
        ("llama4_text", {"intermediate_size_mlp": 64}, "it has chunked_attention layers"),
        ("gemma", {"use_bidirectional_attention": True}, "neither causal"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused(tmp_path, family, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        Runner(worker_config(tiny_model(tmp_path, family, **settings)))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(llama, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, x + 0.01 * x.cumsum(1)))
    with pytest.raises(ConfigError, match="mixes tokens outside attention"):
        Runner(worker_config(llama))


def test_a_model_that_ignores_positions_is_refused(llama, monkeypatch):
    forward = LlamaModel.forward
    monkeypatch.setattr(
        LlamaModel, "forward", lambda m, **k: forward(m, **k | {"position_ids": None})
    )
    with pytest.raises(ConfigError, match="ignores position_ids"):
        Runner(worker_config(llama))


def test_sequences_end_where_the_model_stops_being_right(tmp_path, original):
    with pytest.raises(ConfigError, match=r"max_seq_len is 5000, but .* takes 4096"):
        Runner(worker_config(original, max_seq_len=5000))
    model, prompts = tiny_model(tmp_path, rope_parameters=LONGROPE), random_prompts(3, 58)
    with pytest.raises(ConfigError, match="longrope"):
        Runner(worker_config(model, max_seq_len=65))
    with running(model) as runner:
        assert runner.max_seq_len == 64
        assert generate_ids(runner, prompts, 6) == reference_tokens(model, prompts, 6)


def test_a_model_that_also_takes_images_is_served_as_text(tmp_path, original):
    text = json.loads((original / "config.json").read_text()) | {"model_type": "mistral"}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    settings = Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = Mistral3ForConditionalGeneration(settings)
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(tmp_path)
    (prompt,) = random_prompts(30)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
    with running(tmp_path) as runner:
        assert generate_ids(runner, [prompt], 6) == expected[:, 30:].tolist()
        assert runner.eos_token_ids == {256}


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_generation_config_sets_defaults_and_ends_unless_it_is_turned_off(llama, load_format):
    def model(**settings):
        config = worker_config(llama, load_format=load_format, **settings)
        return Model(config, torch.device("cpu"))

    without = model()
    path = llama / "generation_config.json"
    path.write_text('{"do_sample": true, "top_k": 1, "top_p": null, "eos_token_id": [3, 4]}')
    on, off = model(), model(use_generation_config=False)
    assert on.sampling_defaults == SamplingDefaults(top_k=1) != off.sampling_defaults
    assert on.eos_token_ids == off.eos_token_ids == {3, 4}
    assert on.fingerprint != off.fingerprint == without.fingerprint
    path.write_text('{"do_sample": true, "top_p": 7}')
    with pytest.raises(ConfigError, match=r"generation_config\.json.*top_p"):
        model()


def test_a_gpu_that_is_not_there_is_refused(original):
    with pytest.raises(ConfigError, match="needs 100 GPUs"):
        Runner(worker_config(original, device="cuda:99"))


def test_a_bad_page_table_override_is_refused_at_start_up(original, monkeypatch):
    monkeypatch.setenv("KVRELAY_DEVICE_PAGE_TABLE", "2")
    with pytest.raises(ConfigError, match="KVRELAY_DEVICE_PAGE_TABLE"):
        Runner(worker_config(original))


def test_the_fingerprint_follows_what_the_model_computes(original, llama, device):
    seen = {fingerprint(original)}
    edit_config(llama, transformers_version="5.0.0")
    assert fingerprint(llama, device) in seen

    def flip_one_bit(weights):
        weights["model.layers.1.mlp.up_proj.weight"].view(torch.int32)[77, 5] ^= 1

    edit_weights(llama, flip_one_bit)
    seen.add(fingerprint(llama))
    edit_config(llama, rms_norm_eps=0.1)
    seen |= {fingerprint(llama), fingerprint(llama, load_format="dummy")}
    assert len(seen) == 4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dummy_weights_need_only_a_config_and_are_always_the_same(tmp_path, family, device):
    folder = tmp_path / "shape"
    folder.mkdir()
    shutil.copy(tiny_model(tmp_path, family) / "config.json", folder)
    prompts = [[*prompt, 5] for prompt in random_prompts(20, 20)]
    results = []
    for seed, where in enumerate(["cpu", device]):
        torch.manual_seed(seed)
        with running(folder, load_format="dummy", device=where, max_batch_size=2) as runner:
            results.append((runner.fingerprint, generate_ids(runner, prompts, 6)))
            assert runner.eos_token_ids == {256}
    assert results[0] == results[1]
    first, second = results[0][1]
    assert first != second


def test_num_threads_overrides_the_share_of_the_host(original):
    with running(original, num_threads=3, hooks={"host_ranks": 1000}):
        assert torch.get_num_threads() == 3
    with running(original, num_threads=None, hooks={"host_ranks": 1000}):
        assert torch.get_num_threads() == 1


def test_only_norms_that_give_the_same_values_are_fused():
    plain, offset = norms = torch.nn.ModuleList([GraniteRMSNorm(32), GemmaRMSNorm(32)])
    offset.variance_epsilon = offset.eps
    for norm in norms:
        torch.nn.init.normal_(norm.weight)
    x = torch.randn(3, 32)
    expected = [norm(x) for norm in norms]
    fuse_norms(norms)
    assert ("forward" in vars(plain), "forward" in vars(offset)) == (True, False)
    torch.testing.assert_close([norm(x) for norm in norms], expected)
