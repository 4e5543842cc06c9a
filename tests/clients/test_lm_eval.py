"""lm-eval scores a multiple-choice task through the coordinator as its own `hf` back end does."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

# Written and labelled by a language model. The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "The", "Reykjavík", "東京"],
    "How many legs has a spider?": ["eight", "six", "two hundred", "none"],
    "What do bees make?": ["honey", "Bees", "paper money", "glass"],
    "What is 17 times 3?": ["51", "41", "20", "173"],
    "Which planet is nearest to the Sun?": ["Mercury", "Earth", "Neptune", "Mars"],
    "Steps:\n\n1. boil water\n2. add tea\n\nWhat comes first?": [
        "boiling",
        "adding tea",
        "🙂",
        "3.",
    ],
    "Which gas do plants take in?": ["carbon dioxide", "oxygen", "neon", "steam"],
    "What is the opposite of cold?": ["hot", "wet", "slow", "cold"],
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # a call to the hub
    rows = (json.dumps({"question": q, "choices": c}) for q, c in QUESTIONS.items())
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    return TaskManager(include_path=str(tmp_path), include_defaults=False)


def test_multiple_choice_scores_equal_the_hf_back_ends(smollm, tasks):
    def evaluate(back_end, **arguments):
        run = simple_evaluate(back_end, arguments, ["quiz"], batch_size=4, task_manager=tasks)
        answers = [pair for sample in run["samples"]["quiz"] for pair in sample["filtered_resps"]]
        metrics = [run["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")]
        return metrics, *zip(*answers, strict=True)

    model = smollm.config.model
    ours = evaluate("local-completions", model=model, base_url=f"{smollm.url}/v1/completions")
    theirs = evaluate("hf", pretrained=model, dtype="float32", device="cpu")
    (metrics, likelihoods, are_greedy), expected = ours, theirs
    assert (metrics, are_greedy) == (expected[0], expected[2])
    assert likelihoods == pytest.approx(expected[1], abs=1e-3)
    assert (len(likelihoods), set(are_greedy)) == (4 * len(QUESTIONS), {False, True})
    assert smollm.gen[0].stats()["tokens"]["prefilled"] == 0
