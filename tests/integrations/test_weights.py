"""What gives a server's weights another version, and what does not."""

import random
from types import SimpleNamespace

import pytest
import torch

from kvrelay.integrations.vllm.worker.kv_settings import kv_settings
from kvrelay.node.weights import Weights
from tests.integrations.engines import adapter

BUSY = {"is_paused": False, "was_empty": False, "is_empty": False}
EMPTY = {"is_paused": False, "was_empty": True, "is_empty": True}


def model(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"scale": (), "norm": (7,), "query": (64, 100), "key": (64, 100)}
    return {n: torch.randn(s, generator=generator).to(device).half() for n, s in shapes.items()}


def server(tensors, adapters=None):
    def read(adapter):
        return adapters[adapter.lora_path]

    return Weights(tensors.items(), tensors.items, read, lambda adapter: True)


def update(weights, tensors):
    assert list(dict(weights.loading(tensors.items()))) == list(tensors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_update_in_any_order_and_pieces_gives_a_fresh_servers_version(device):
    updated = server(model(0))
    for name, tensor in reversed(model(1, device).items()):
        update(updated, {name: tensor})
    assert updated.version == server(model(1)).version != server(model(0)).version


def test_any_bit_of_any_tensor_counts_and_so_do_their_names():
    rng, versions = random.Random(0), {server(model(0)).version}
    for place in rng.sample(range(64 * 100), 40):
        changed = model(0)
        changed["key"].view(-1).view(torch.int16)[place] ^= 1 << rng.randrange(15)
        versions.add(server(changed).version)
    swapped = model(0) | {"key": model(0)["query"], "query": model(0)["key"]}
    assert len(versions | {server(swapped).version}) == 42


def test_a_sparse_patch_counts_together_with_what_it_patches():
    first, second = ({"norm": torch.full([7], torch.nan)} for _ in range(2))
    first["norm"][0] = second["norm"][1] = 1
    both, latest = server(model(0)), server(model(0))
    for weights, patch in (both, first), (both, second), (latest, second):
        update(weights, patch)
    assert both.version != latest.version


def test_a_cache_that_outlives_an_update_is_part_of_the_version():
    weights, fresh = server(model(0)), server(model(1))
    weights.begin_step(**BUSY)
    update(weights, model(1))
    weights.begin_step(**BUSY)
    assert weights.version.startswith(f"{fresh.version} with a cache from ")

    weights.begin_step(**BUSY | {"was_empty": True})

    assert weights.version == fresh.version


@pytest.mark.parametrize("is_paused", [False, True])
def test_an_update_that_passes_some_tensors_and_writes_others_counts_by_both(is_paused):
    def version_after(seed):
        weights = server(tensors := model(0))
        weights.begin_step(**EMPTY | {"is_paused": is_paused})
        update(weights, {"norm": model(1)["norm"]})
        weights.note_direct_write()
        tensors["key"].copy_(model(seed)["key"])
        weights.begin_step(**EMPTY)
        return weights.version

    assert version_after(2) == version_after(2) != version_after(3)


@pytest.mark.parametrize("is_written", [False, True])
def test_parameters_that_are_written_during_a_pause_are_noticed(is_written):
    weights = server(tensors := model(0))
    weights.begin_step(**EMPTY | {"is_paused": True})
    tensors["key"][3, 3] += is_written
    weights.begin_step(**EMPTY)
    assert (weights.version != server(model(0)).version) == is_written


def test_an_adapter_that_is_replaced_in_place_shares_its_cache_with_the_old_one():
    files = {"/sql": "old", "/next": "newest"}
    weights = server(model(0), files)
    weights.note_adapter(adapter("sql", "/sql"))
    weights.begin_step(**BUSY)
    files["/sql"] = "new"
    weights.note_adapter(adapter("sql", "/sql", 2))
    assert weights.adapters["sql"].startswith("new with a cache from ")
    weights.begin_step(**EMPTY)
    assert weights.adapters == {"sql": "new"}

    for each in adapter("sql", "/next", 3), adapter("sql", "/sql", 2):  # an old request's, again
        weights.note_adapter(each)

    assert weights.adapters == {"sql": "newest"}


def test_an_adapter_that_is_loaded_in_place_also_changes_the_requests_for_its_old_path():
    weights, old = server(model(0), {"/v1": "one", "/v2": "two"}), adapter("sql", "/v1")
    before = weights.version_with(old)
    weights.begin_step(**BUSY)

    weights.note_adapter(adapter("sql", "/v2"))

    assert (weights.adapters, weights.changes) == ({"sql": "two"}, 1)
    assert weights.version_with(old) not in (before, weights.version_with(adapter("sql", "/v2")))


def test_an_empty_pool_is_not_enough_while_another_connector_may_have_old_kv():
    weights = server(model(0))
    weights.begin_step(**BUSY)
    weights.begin_step(**BUSY | {"is_empty": True})
    update(weights, model(1))
    weights.begin_step(**BUSY | {"is_empty": True})
    assert "with a cache from" in weights.version


def test_parameters_of_any_stride_can_be_digested():
    odd = {"a": torch.ones(8)[::2], "b": torch.ones(1).expand(9), "c": torch.rand(64, 100).T}
    before = Weights(None, odd.items, None, None).version
    odd["c"][1, 2] += 1
    assert Weights(None, odd.items, None, None).version != before


def test_the_original_length_counts_for_a_rotary_embedding_that_ignores_the_present_one():
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    short, long = (rope | {"original_max_position_embeddings": n} for n in (512, 1024))
    assert settings_of(rope_parameters=short) != settings_of(rope_parameters=long)


def settings_of(max_model_len=1024, tuning=False, **changes):
    from transformers import LlamaConfig

    unset = dict.fromkeys(["quantization", "quantization_config", "code_revision"])
    model_config = SimpleNamespace(
        hf_config=LlamaConfig(**changes), multimodal_config=None, dtype=torch.float16, **unset
    )
    model_config.max_model_len, attention = max_model_len, SimpleNamespace(use_non_causal=False)
    (module := torch.nn.Module()).attn_temperature_tuning = tuning
    config = SimpleNamespace(model_config=model_config, attention_config=attention)
    return kv_settings(config, torch.nn.Sequential(module))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}, None),
        ({"max_position_embeddings": 9999, "eos_token_id": 7, "use_cache": False}, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "max_position_embeddings"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"never_heard_of": [1.5] * 99}, "never_heard_of"),
        ({"max_model_len": 9999}, None),
        ({"tuning": True}, "max_model_len"),
    ],
)
def test_only_settings_that_may_shape_kv_are_compared(changes, named):
    different = dict(settings_of(**changes).items() ^ settings_of().items())
    assert named in str(different) if named else not different


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_limit_counts_where_it_passes_a_length_at_which_the_rotary_embedding_changes(rope):
    """Whatever the model's modules: under vLLM 0.36, Phi-3's are those of Transformers."""
    if rope["rope_type"] == "longrope":
        rope = rope | {"original_max_position_embeddings": 2048}
    lengths = {"max_position_embeddings": 2048 if rope["rope_type"] == "dynamic" else 8192}
    short, full, longer = (
        settings_of(limit, rope_parameters=dict(rope), **lengths) for limit in (1024, 2048, 2049)
    )

    assert short == full
    assert ["max_model_len" in name for name, _ in longer.items() ^ full.items()] == [True]
