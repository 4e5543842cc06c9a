"""Tokens into text that is safe to send: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_LONG_RUN_TOKENS = 32


class Detokenizer:
    """Decodes one token at a time.

    A token's text depends on its neighbours: a leading space is dropped at the start of a text,
    and one character may span several tokens. So each is decoded behind the ones before it.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        context = list(prompt[-_CONTEXT_TOKENS:])
        # Half a character at the prompt's end must not swallow the first bytes of the answer.
        self._restart([] if decode(context).endswith(_BROKEN) else context)

    def push(self, token: int) -> str:
        """Return the characters that `token` completes."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(_BROKEN)
        new = whole[self._returned :]
        self._returned += len(new)
        if new and whole == text:
            self._restart(self._tokens[self._context :])
        elif whole == text and len(self._tokens) > _LONG_RUN_TOKENS and not self._decode([token]):
            self._tokens.pop()  # a skipped special token; a run of them would cost its square
        return new

    def flush(self) -> str:
        """Return what is left when no more tokens will come: bytes that form no character."""
        return self._decode(self._tokens)[self._returned :]

    def _restart(self, context: list[int]) -> None:
        self._tokens = context
        self._context = len(context)
        self._returned = len(self._decode(context))


class StopScanner:
    """Ends a text at its first stop string, holding back whatever may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Return the text that is now certain to come before any stop string."""
        text = self._held + text
        # The stop that ends first wins, so the result does not depend on how text is split.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back, now that no more text will come."""
        return self._held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
