"""What a reply tells of its prompt: the text for `echo`, and the log probabilities."""

from collections.abc import Container, Iterator, Sequence

from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.replies import Delta, PromptLogprob, TokenLogprob
from kvrelay.builtin.openai.requests import CompletionRequest
from kvrelay.builtin.text.detokenizer import Detokenizer
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.sampling import SampledToken

_TOKENS_PER_DELTA = 64  # with 20 alternatives each, some 10 ms of the event loop


def prompt_deltas(
    job: Job, scores: Sequence[SampledToken], tokenizer: Tokenizer, hidden: Container[int]
) -> Iterator[Delta]:
    """`scores` has an entry for each token but the first, if the request asked for them."""
    request, tokens = job.request, job.tokens
    echoes = isinstance(request, CompletionRequest) and request.echo
    if request.resume or not (echoes or request.prompt_logprobs is not None):
        return
    given = request.prompt if isinstance(request, CompletionRequest) else None
    text = Detokenizer(tokenizer, (), hidden)
    for start in range(0, len(tokens), _TOKENS_PER_DELTA):
        end, first, delta = start + _TOKENS_PER_DELTA, start == 0, Delta()
        scored = scores[max(0, start - 1) : end - 1]
        if echoes and isinstance(given, str):
            delta.text = given if first else ""
        elif echoes:
            delta.text = "".join(map(text.push, tokens[start:end]))
            delta.text += text.flush() if end >= len(tokens) else ""
        if echoes and (count := request.alternatives) is not None:
            delta.logprobs = [TokenLogprob(tokenizer.name_of(tokens[0]), None)] if first else []
            delta.logprobs += [tokenizer.logprob(score, count) for score in scored]
        if (count := request.prompt_logprobs) is not None:
            delta.prompt_logprobs = [None] if first else []
            delta.prompt_logprobs += [_by_id(score, count, tokenizer) for score in scored]
        if delta.text or delta.logprobs or delta.prompt_logprobs:
            yield delta


def resumed_offset(job: Job, tokenizer: Tokenizer) -> int:
    """The `text_offset` that follows all that the client already has."""
    request = job.request
    if not (isinstance(request, CompletionRequest) and request.resume) or request.logprobs is None:
        return 0
    echoed = job.tokens if request.echo else []
    return sum(len(tokenizer.name_of(token)) for token in echoed + request.resume)


def _by_id(score: SampledToken, count: int, tokenizer: Tokenizer) -> dict[int, PromptLogprob]:
    entry = tokenizer.logprob(score, count)
    own = {score.token_id: PromptLogprob(entry.logprob or 0.0, score.rank or 1, entry.token)}
    ranked = enumerate(zip(score.top_logprobs, entry.top_logprobs, strict=False), 1)
    return own | {
        token: PromptLogprob(other.logprob, rank, other.token)
        for rank, ((token, _), other) in ranked
    }
