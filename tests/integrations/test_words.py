"""A text that is tokenized in pieces, or detokenized from its end, reads as it does whole."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters
from tokenizers.decoders import DecodeStream

from kvrelay.integrations.vllm.api import words
from kvrelay.integrations.vllm.api.detokenizer import short_stream
from kvrelay.integrations.vllm.api.words import ParallelEncoder

PIECES = [*"abe_ é河\u0301'.1²\n", "  ", "the", " river", " Old", "'s", "2345", "<|end|>", "<t>"]
LIKE_LLAMA = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"
)


def by_pattern(pattern):
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), as_bytes])


def trained(splitter, normalizer=None, added="<t>"):
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    texts = ["".join(random.Random(seed).choices(PIECES, k=80)) for seed in range(30)]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens([added])
    return tokenizer


@pytest.mark.parametrize(
    ("parts", "is_cut"),
    [
        ([splitters.ByteLevel(add_prefix_space=False)], True),
        ([splitters.ByteLevel(add_prefix_space=True)], True),
        ([splitters.Metaspace(prepend_scheme="first")], True),
        ([by_pattern(LIKE_LLAMA), normalizers.NFC()], True),
        ([by_pattern(LIKE_LLAMA), None, AddedToken("the", lstrip=True)], True),
        ([by_pattern(rf"[é河 ]*[é河]|{LIKE_LLAMA}")], True),
        ([splitters.Metaspace(split=False)], False),
        ([None], False),
        ([by_pattern(r"[\p{L} ]+|.")], False),
        ([by_pattern(rf"(?<=r )river|{LIKE_LLAMA}")], False),
        ([by_pattern(LIKE_LLAMA), normalizers.Prepend("_")], False),
        ([by_pattern(LIKE_LLAMA), None, "the river"], False),
        ([by_pattern(LIKE_LLAMA), None, "the "], False),
        ([by_pattern(LIKE_LLAMA), None, AddedToken("the", rstrip=True)], False),
    ],
)
def test_any_text_gets_the_tokenizers_own_tokens(parts, is_cut, monkeypatch):
    monkeypatch.setattr(words, "_PIECE_CHARACTERS", 1)
    rng, encoder = random.Random(0), ParallelEncoder(tokenizer := trained(*parts))
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(60))) for _ in range(300)]

    assert encoder.encode(texts) == [tokenizer.encode(text).ids for text in texts]
    assert encoder.cuts_words == is_cut


def with_bytes():
    tokenizer = trained(splitters.ByteLevel(add_prefix_space=False))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def with_byte_fallback():
    """As Llama 2's, which takes the space off the start of a text."""
    names = ["_", "_a", "b", *(f"<0x{byte:02X}>" for byte in b"\n" + "é河".encode())]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<|end|>"])
    steps = decoders.Replace("_", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def texts_of(stream, tokenizer, answer):
    texts = []
    try:
        for token in answer:
            texts.append(stream.step(tokenizer, token))
    except Exception:  # vLLM then starts a stream without context
        texts.append("reset")
    return texts


@pytest.mark.parametrize("make", [with_bytes, with_byte_fallback])
def test_an_answer_has_the_same_text_after_the_end_of_its_prompt(make):
    rng, tokenizer, shortened = random.Random(0), make(), 0
    runs = [tokenizer.encode(text).ids for text in ("_", "b", "\n", "é", "河", "<|end|>")]
    for _ in range(2000):
        usual = rng.sample(runs, rng.randint(1, 3))
        prompt = [*runs[1], *(token for run in rng.choices(usual, k=40) for token in run)]
        answer = rng.choices(range(tokenizer.get_vocab_size()), k=4)
        if short := short_stream(tokenizer, prompt, skips := rng.random() < 0.7):
            whole, shortened = DecodeStream(prompt, skips), shortened + 1
            assert texts_of(short, tokenizer, answer) == texts_of(whole, tokenizer, answer)
    assert shortened > 1000
