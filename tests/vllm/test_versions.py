"""What only vLLM 0.36 has, and which changes the version of weights or of an adapter."""

from importlib.metadata import version

import pytest
import torch

from kvrelay.node.weights import Weights

pytestmark = pytest.mark.skipif(version("vllm") < "0.36", reason="an older vLLM lacks these")


def test_a_load_plans_own_copies_are_noticed_without_a_pause(monkeypatch):
    from vllm.model_executor.model_loader.reload import plan

    from kvrelay.integrations.vllm.watch import _watch_load_plans

    monkeypatch.setattr(plan, "_copy_all", plan._copy_all)  # so that it is put back
    tensors = {"key": torch.zeros(4)}
    _watch_load_plans(weights := Weights(tensors.items(), tensors.items))
    before = weights.version

    plan._copy_all({("key", 0): (tensors["key"], torch.ones(4))})
    weights.begin_step(is_paused=False, was_empty=True, is_empty=True)

    assert tensors["key"].all()
    assert weights.version != before


def test_an_adapter_counts_by_its_tensors_and_by_whether_its_embeddings_apply(tmp_path):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.request import _TensorLoRARequest

    from kvrelay.integrations.vllm.watch import _digest_adapter

    def digest(value, **settings):
        content = {"_lora_tensors": {"a": torch.full([4], value)}, "_peft_config": {"r": 8}}
        adapter = _TensorLoRARequest("sql", 1, str(tmp_path), **content)
        return _digest_adapter(LoRAConfig(**settings), adapter)

    assert digest(1.0) == digest(1.0)
    assert len({digest(1.0), digest(2.0), digest(1.0, enable_embedding_modules=True)}) == 3
