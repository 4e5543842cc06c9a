"""One choice's tokens as the client sees them: text, log probabilities and the reason it ended."""

from kvrelay.builtin.openai.replies import Delta
from kvrelay.builtin.text.detokenizer import Detokenizer, StopScanner
from kvrelay.builtin.text.outputs import Output
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.sampling import SampledToken, SamplingParams


class Transcript:
    """Its deltas depend on the tokens alone, so any worker can replay them and carry on."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, output: Output
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._text = Detokenizer(tokenizer, prompt, output.hidden)
        self._parser = output.parser
        self._stops = StopScanner(params.stop)
        self.num_tokens = 0
        self.finish_reason: str | None = None

    def replay(self, delivered: list[int]) -> None:
        """Catch up with a client that has these tokens and their text already."""
        for token in delivered:
            if not self.finish_reason:
                self._read(token)

    def push(self, token: SampledToken) -> Delta:
        delta = self._read(token.token_id)
        delta.token_ids, delta.finish_reason = [token.token_id], self.finish_reason
        if self._params.logprobs is not None:
            delta.logprobs = [self._tokenizer.logprob(token)]
        return delta

    def _read(self, token: int) -> Delta:
        text = self._text_of(token)
        if not self._parser:
            return Delta(text)
        delta = self._parser.push(text, last=self.finish_reason is not None)
        if self._parser.num_calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        return delta

    def _text_of(self, token: int) -> str:
        self.num_tokens += 1
        ended = token in self._params.stop_token_ids
        last = ended or self.num_tokens >= self._params.max_tokens
        text = "" if ended else self._text.push(token)
        if last:
            text += self._text.flush()
        if self.num_tokens > self._params.min_tokens:
            text = self._stops.push(text)
        if last:
            text += self._stops.flush()
        if ended or self._stops.stopped:
            self.finish_reason = "stop"
        elif last:
            self.finish_reason = "length"
        return text
