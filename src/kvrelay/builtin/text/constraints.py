"""Holds a sequence to a grammar. This is the one module that imports llguidance."""

from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.errors import BadRequest

_QUIET = LLParserLimits(verbose_errors=False)  # or an error quotes the output and the grammar


class GrammarConstraint:
    """An `engine.batch.Constraint`. It catches up by itself, as after a resume or a preemption."""

    def __init__(self, matcher: LLMatcher, asked_by: str) -> None:
        self._matcher = matcher
        self._asked_by = asked_by
        self._consumed = 0
        self.error: BadRequest | None = None

    def fresh(self) -> "GrammarConstraint":
        """A copy for one sequence, of a constraint that no sequence uses."""
        return GrammarConstraint(self._matcher.deep_copy(), self._asked_by)

    def allowed(self, tokens: Sequence[int], num_prompt_tokens: int) -> bytes:
        new = list(tokens[num_prompt_tokens + self._consumed :])
        self._consumed += len(new)
        if new:
            self._matcher.consume_tokens(new)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:500]
            self.error = BadRequest(f"{self._asked_by} cannot be enforced: {reason}")
        return mask


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, markers: Collection[int], eos: Collection[int]
    ) -> None:
        """Blocking. Text in a grammar never matches `markers`, nor any special token."""
        vocabulary = _Vocabulary(tokenizer, vocab_size, {*markers, *eos}, min(eos))
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(eos))

    def compile(self, grammar: str, asked_by: str) -> GrammarConstraint:
        """Blocking. `asked_by` names the request's fields, for errors."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_QUIET)
        constraint = GrammarConstraint(matcher, asked_by)
        constraint.allowed((), 0)
        if constraint.error:
            raise constraint.error
        return constraint


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, markers: set[int], eos: int) -> None:
        self.eos_token_id = eos
        self.special_token_ids = [t for t in tokenizer.special_ids | markers if t < size]
        self.tokens = [
            tokenizer.bytes_of(token) if tokenizer.knows(token) else b"" for token in range(size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """It would tokenize the text that a grammar forces, which ours turn off."""
        return []
