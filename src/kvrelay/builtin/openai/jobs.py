"""A request as jobs: one for each choice, so one sequence and one transfer each."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from kvrelay.builtin.openai.requests import ChatRequest, Request
from kvrelay.core.errors import BadRequest
from kvrelay.core.handoff import ContextLeg, GenerationLeg
from kvrelay.core.relayed import MAX_CHOICES
from kvrelay.core.sampling import SamplingDefaults, SamplingParams

Tokenize = Callable[[Request], Awaitable[list[int]]]

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_NO_DEFAULTS = SamplingDefaults()


@dataclass(slots=True)
class Job:
    request: Request  # as if this choice alone had been asked for
    request_id: str  # shared by a request's jobs, and the client's to choose: never a key
    index: int
    tokens: list[int]  # the prompt
    leg: ContextLeg | GenerationLeg | None = None
    text_offset: int = 0  # of the next token that has a log probability
    # While this holds, a leg with nothing to say tells its coordinator that it is not forgotten.
    is_progressing: Callable[[], bool] = lambda: False
    # Called if the reply, and so a ticket in it, will never be complete.
    on_abandon: Callable[[], None] = lambda: None

    def sampling(
        self, max_seq_len: int, vocab_size: int, defaults: SamplingDefaults = _NO_DEFAULTS
    ) -> SamplingParams:
        """The job's settings, checked against the model. `max_tokens` counts resumed tokens too."""
        request = self.request
        for name, ids in (
            ("prompt", self.tokens),
            ("resume", request.resume),
            ("stop_token_ids", request.stop_token_ids),
            ("logit_bias", request.logit_bias),
        ):
            if ids and max(ids) >= vocab_size:
                raise BadRequest(
                    f"{name} has token id {max(ids)}, out of range for a vocabulary of {vocab_size}"
                )
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or ()
        named = {name: getattr(request, name) for name in SamplingParams.__struct_fields__}
        settings = asdict(defaults) | {name: v for name, v in named.items() if v is not None}
        settings["max_tokens"] = self._max_tokens(max_seq_len, settings.pop("max_new_tokens"))
        return replace(
            SamplingParams(**settings),
            stop=tuple(filter(None, stops)),
            stop_token_ids=tuple(request.stop_token_ids or ()),
            logprobs=request.alternatives,
            prompt_logprobs=None if request.resume else request.prompt_alternatives,
        )

    def _max_tokens(self, max_seq_len: int, default: int | None) -> int:
        request, room = self.request, max_seq_len - len(self.tokens)
        asked = 1 if request.output_limit == 0 else request.output_limit  # a prefill samples one
        if room < (asked or 1):
            raise BadRequest(
                f"the prompt is too long: its {len(self.tokens)} tokens and {asked or 1} of "
                f"output (max_tokens) exceed the maximum context length of {max_seq_len} tokens"
            )
        usual = room if isinstance(request, ChatRequest) else _DEFAULT_COMPLETION_TOKENS
        usual = min(usual, default or usual)
        least = request.min_tokens or 0
        most = asked or min(max(usual, least), room)
        if least > most:
            raise BadRequest(f"min_tokens ({least}) exceeds max_tokens ({most})")
        return most


async def make_jobs(request: Request, request_id: str, tokenize: Tokenize) -> list[Job]:
    """Choices in OpenAI's order: each prompt's `n` together. The i-th is seeded seed + i."""
    n, prompts = request.n or 1, _prompts_of(request)
    if len(prompts) * n > MAX_CHOICES:
        raise BadRequest(
            f"{len(prompts)} prompts with n={n} pass the limit of {MAX_CHOICES} choices"
        )
    first, count = (request.relayed.choice, 1) if request.relayed else (0, n)
    jobs: list[Job] = []
    for single, known in prompts:
        tokens = known or await tokenize(single)
        for _ in range(count):
            index = first + len(jobs)
            own = replace(single, n=None, seed=_nth_seed(single.seed, index % n))
            leg = _leg(request, len(jobs), len(prompts) * count)
            jobs.append(Job(own, request_id, index, tokens, leg))
    return jobs


def _prompts_of(request: Request) -> list[tuple[Request, list[int] | None]]:
    """The request as if it had only that prompt, and the prompt's tokens if they are given."""
    given = request.prompt_token_ids
    if isinstance(request, ChatRequest) or (given and not request.prompt):
        return [(request, given)]
    prompts = request.prompts()[: 1 if given else None]
    if [] in prompts:
        raise BadRequest("the prompt is empty")
    return [
        (replace(request, prompt=prompt), given)
        if isinstance(prompt, str)
        else (replace(request, prompt=None), given or prompt)
        for prompt in prompts
    ]


def _nth_seed(seed: int | None, draw: int) -> int | None:
    return None if seed is None else (seed + draw + 2**63) % 2**64 - 2**63


def _leg(request: Request, index: int, choices: int) -> ContextLeg | GenerationLeg | None:
    if params := request.disaggregated_params:
        if params.transfer_id and choices > 1:
            raise BadRequest("a transfer is for one choice: send one prompt, with n=1")
        if params.request_type == "context_only":
            return ContextLeg(params.transfer_id, params.schedule_style, params.loan)
        if params.request_type == "generation_only":
            return GenerationLeg(params.ticket())
    elif vllm := request.kv_transfer_params:
        if vllm.do_remote_decode:
            return ContextLeg()
        if vllm.do_remote_prefill:
            if len(vllm.tickets) != choices:
                raise BadRequest(
                    f"kv_transfer_params has {len(vllm.tickets)} tickets for {choices} choices"
                )
            return GenerationLeg(vllm.tickets[index], resample_first_token=True)
    return None
