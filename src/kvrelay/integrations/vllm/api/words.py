"""Tokenizes a long text on many cores.

Most tokenizers split a text into words, and then treat each word by itself. So a text's tokens are
those of its pieces, if it is cut where a word is sure to end.
"""

import re
from copy import deepcopy
from itertools import chain, islice, pairwise
from string import ascii_lowercase
from typing import Any

_PIECE_CHARACTERS = 1024  # about half a millisecond of work
_WORD_END = re.compile("(?<=[a-z])(?= [a-z])")  # a tokenizer may treat other letters otherwise
_SAMPLE = f"It's  the river's end, and we go\n\nto 1234 café of {' '.join(ascii_lowercase * 2)}."


class ParallelEncoder:
    def __init__(self, backend: Any) -> None:
        """`backend` is a `tokenizers.Tokenizer`."""
        self._own = deepcopy(backend)  # vLLM sets a limit on its own for each use
        self._own.no_truncation()
        self._own.no_padding()
        self.cuts_words = _keeps_words_apart(self._own)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens. The GIL is free for nearly all of the time."""
        cut = [_pieces(text) if self.cuts_words else [text] for text in texts]
        encoded = iter(self._own.encode_batch_fast([*chain(*cut)], add_special_tokens=False))
        return [[*chain(*(each.ids for each in islice(encoded, len(own))))] for own in cut]


def _pieces(text: str) -> list[str]:
    starts = [0]
    while found := _WORD_END.search(text, starts[-1] + _PIECE_CHARACTERS):
        starts.append(found.start())
    return [text[start:end] for start, end in pairwise([*starts, len(text)])]


def _keeps_words_apart(tokenizer: Any) -> bool:
    """Whether nothing in it can reach, or look, across a `_WORD_END`."""
    splitter, added = tokenizer.pre_tokenizer, tokenizer.get_added_tokens_decoder().values()
    if not splitter or type(tokenizer.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    if any(token.rstrip or token.single_word or " " in token.content.lstrip() for token in added):
        return False

    def words(*texts: str) -> list[str]:
        return [word for text in texts for word, _ in splitter.pre_tokenize_str(text)]

    looks_back = b"(?<" in splitter.__getstate__()
    return not looks_back and words(_SAMPLE) == words(*_WORD_END.split(_SAMPLE))
