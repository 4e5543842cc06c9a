"""A prompt as routing sees it: a length, and a key for each of its blocks."""

from collections.abc import Iterable, Sequence

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.core.hashing import block_keys


class Prompt:
    """The tokens and salt that a worker will see."""

    def __init__(self, tokens: Sequence[int], salt: str | None = None) -> None:
        self.length = len(tokens)
        self._tokens, self._salt = tokens, salt
        self._keys: dict[int, list[int]] = {}  # by block size

    @classmethod
    def of_length(cls, length: int) -> "Prompt":
        """A prompt that was not tokenized, and so overlaps with nothing."""
        prompt = cls(())
        prompt.length = length
        return prompt

    def prepare(self, candidates: Iterable[Candidate]) -> None:
        """Do the hashing now, on any thread, so that `Router.pick` need not."""
        for size in {candidate.index.tokens_per_block for candidate in list(candidates)}:
            self.keys(size)

    def keys(self, tokens_per_block: int) -> list[int]:
        if not self._tokens or not tokens_per_block:  # a degraded worker's block size is 0
            return []
        if tokens_per_block not in self._keys:
            self._keys[tokens_per_block] = block_keys(self._tokens, self._salt, tokens_per_block)
        return self._keys[tokens_per_block]
