"""A small tokenizer of each family. In the first two, ids 0 to 255 are the bytes of UTF-8."""

import functools
import tempfile

from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.config import ProcessConfig

SPECIAL = ["</s>", "<s>", "<unk>"]
LETTERS = [*"abgilnortwd.'"]


def numbered(*pieces):
    return {piece: at for at, piece in enumerate(pieces)}


def byte_level(words=()):
    """GPT-2's, Llama 3's and Qwen's. `words` are further tokens, which no text is encoded to."""
    spelling = bytes_to_unicode()
    spelt = ["".join(map(spelling.get, word.encode())) for word in ("", *words)][1:]
    vocabulary = numbered(*map(spelling.get, range(256)), *SPECIAL, "Ġb", "Ġä", *spelt)
    backend = Backend(models.BPE(vocabulary, [("Ġ", "b"), ("Ġ", "ä")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_fallback():
    """Llama 2's, Mistral's and Gemma's."""
    merges = [("▁", "b"), ("▁b", "i"), ("▁bi", "g"), ("▁", "▁")]
    bytes_ = (f"<0x{byte:02X}>" for byte in range(256))
    vocabulary = numbered(*bytes_, *SPECIAL, "▁", *LETTERS, *map("".join, merges))
    backend = Backend(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def unigram():
    """T5's and XGLM's."""
    pieces = [*SPECIAL, "▁", "▁big", "world", "é", "\N{REPLACEMENT CHARACTER}", *LETTERS]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return backend


def word_piece():
    """BERT's, which Chinese GPT-2s use."""
    vocabulary = numbered(*SPECIAL, "big", "世", *LETTERS, *(f"##{x}" for x in LETTERS))
    backend = Backend(models.WordPiece(vocabulary, unk_token="<unk>"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def word_suffix():
    """The first GPT's, where a token ends a word."""
    vocabulary = numbered(*SPECIAL, *LETTERS, *(f"{x}</w>" for x in LETTERS))
    backend = Backend(models.BPE(vocabulary, [], unk_token="<unk>", end_of_word_suffix="</w>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    return backend


FAMILIES = {f.__name__: f for f in (byte_level, byte_fallback, unigram, word_piece, word_suffix)}


def save(folder, backend, special=(), added=(), **settings):
    backend.add_special_tokens([*SPECIAL, *special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    library = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **settings)
    library.save_pretrained(folder)
    return library


def load(backend, **options):
    """Our tokenizer and transformers', of the same files."""
    with tempfile.TemporaryDirectory() as folder:
        library = save(folder, backend, **options)
        return Tokenizer.load(ProcessConfig(model=folder)), library


@functools.cache
def tokenizer_of(name):
    """Of a family, or of a model on the hub."""
    if name in FAMILIES:
        return load(FAMILIES[name]())
    return Tokenizer.load(ProcessConfig(model=name)), AutoTokenizer.from_pretrained(name)
