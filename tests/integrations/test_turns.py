"""A chat that is tokenized turn by turn has the tokens that it has as a whole."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from kvrelay.integrations.vllm.api.turns import TurnCache, safe_cuts

PIECES = [*"ab é<|>\n", "  ", "the", " river", "<|start|>", "<|end|>", "<|sta", "<think>"]


def make_tokenizer(kind, *added):
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    if kind == "prepending":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.NFKC()])
    elif kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
    texts = ["".join(random.Random(seed).choices(PIECES, k=50)) for seed in range(20)]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer.add_special_tokens(["<|start|>", AddedToken("<|end|>", rstrip=True, special=True)])
    tokenizer.add_tokens(["<think>", *added])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template="<|start|>{{ text }}"
    )


def make_cache(tokenizer, encoded):
    async def encode(parts):
        encoded.extend(parts)
        return tokenizer(parts, add_special_tokens=False)["input_ids"]

    return TurnCache(safe_cuts(tokenizer), encode)


@pytest.mark.parametrize("kind", ["bytes", "first", "always", "prepending"])
async def test_any_text_gets_the_tokenizers_own_tokens(kind):
    rng, tokenizer = random.Random(kind), make_tokenizer(kind)
    cache = make_cache(tokenizer, [])
    for _ in range(300):
        text = "".join(rng.choices(PIECES, k=rng.randrange(30)))
        assert await cache.tokenize(text, "") == tokenizer.encode(text, add_special_tokens=False)


async def test_only_new_turns_are_tokenized_and_each_salt_has_its_own():
    cache = make_cache(make_tokenizer("bytes"), encoded := [])
    await cache.tokenize(first := "<|start|>the river<|end|><|start|>a", "ours")
    encoded.clear()

    await cache.tokenize(f"{first}b<|end|><|start|>a", "ours")
    assert encoded == ["<|start|>ab"]
    await cache.tokenize(first, "theirs")
    assert "<|start|>the river" in encoded


@pytest.mark.parametrize(
    "added", ["a<|st", AddedToken("ab", single_word=True), AddedToken("<|x|>", lstrip=True)]
)
def test_a_tokenizer_whose_tokens_can_reach_across_a_cut_is_left_alone(added):
    assert safe_cuts(make_tokenizer("bytes", added)) is None
