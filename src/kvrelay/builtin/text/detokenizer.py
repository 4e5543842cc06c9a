"""Tokens into text that is safe to send: whole characters only, and no part of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Container, Sequence

from kvrelay.builtin.text.tokenizer import Tokenizer

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Detokenizer:
    """Decodes the tokens that follow a prompt, one at a time and each at the same cost."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Container[int]) -> None:
        """The tokens in `hidden` have no text."""
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._previous = next(filter(self._has_text, reversed(prompt)), None)
        # Byte fallback replaces each stray byte, and other decoders each broken character.
        errors = "surrogateescape" if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)

    def push(self, token: int) -> str:
        """Return the characters that `token` completes."""
        if not self._has_text(token):
            return ""
        piece = self._tokenizer.bytes_after(self._previous, token)
        self._previous = token
        return self._utf8.decode(piece).translate(_ESCAPED_BYTES)

    def flush(self) -> str:
        """Return what is left when no more tokens will come: bytes that form no character."""
        return self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)

    def _has_text(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.knows(token)


class StopScanner:
    """Ends a text at its first stop string, holding back whatever may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Return the text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        searched, text = len(self._held), self._held + text
        # The stop that ends first wins, so the result does not depend on how text is split.
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        # A character that fails this test is sent, so all but one are tested only once.
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back, now that no more text will come."""
        return self._held

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
