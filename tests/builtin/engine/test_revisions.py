"""`revision` picks among the commits of a model that is in the hub's cache."""

import shutil

from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.testing import default_model
from tests.builtin.engine.driver import running, worker_config

COMMITS = {"main": "a" * 40, "tuned": "b" * 40}


def test_a_revision_chooses_the_weights_and_the_tokenizer(tmp_path, monkeypatch):
    repository = tmp_path / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (name, commit) in enumerate(COMMITS.items()):
        (repository / "refs" / name).write_text(commit)
        shutil.copytree(default_model(seed=seed), repository / "snapshots" / commit)
    tuned = repository / "snapshots" / COMMITS["tuned"]
    (tuned / "chat_template.jinja").unlink()
    (tuned / "chat_template.json").write_text('{"chat_template": "tuned"}')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def loaded(model, **settings):
        with running(model, **settings) as runner:
            template = Tokenizer.load(worker_config(model, **settings)).template_source
            return runner.fingerprint, template

    weights, template = loaded("org/tiny")
    assert loaded("org/tiny", revision="tuned") == loaded(tuned) != (weights, "tuned")
    assert (
        loaded("org/tiny", tokenizer_revision="tuned") == (weights, "tuned") != (weights, template)
    )
