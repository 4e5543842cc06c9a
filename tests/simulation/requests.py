"""A client and its coordinator in one, which acts only when the simulation lets it."""

from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.requests import CompletionRequest
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import ContextLeg, GenerationLeg
from tests.simulation.workers import reference


class Request:
    """`style` is a schedule style, "plain", or "vllm" for gen to sample the first token."""

    def __init__(self, name, prompt, max_tokens, style, windows):
        self.name, self.prompt, self.max_tokens, self.style = name, prompt, max_tokens, style
        self.expected = reference(prompt, max_tokens, windows)
        self.tokens = []
        self.attempts = 0
        self.task = self.worker = self.ticket = None
        self.finished = False

    def attempt(self, ctx, gen):
        """Begin, or carry on from the tokens that have been delivered."""
        self.attempts += 1
        self.ctx, self.gen, self.transfer_id = ctx, gen, f"{self.name}.{self.attempts}"
        if self.style == "plain":
            self._send(ctx if len(self.prompt) % 2 else gen, None)
        else:
            style = "context_first" if self.style == "vllm" else self.style
            self._send(ctx, ContextLeg(self.transfer_id, style))

    def hand_off(self):
        ticket, self.ticket = self.ticket, None
        self._send(self.gen, GenerationLeg(ticket, resample_first_token=self.style == "vllm"))

    def disconnect(self):
        self.ticket = None
        if self.task:
            self.task.cancel()

    @property
    def is_open(self):
        return bool(
            self.ticket or (self.task and not self.task.done() and not self.worker.node.dead)
        )

    @property
    def error(self):
        return self.task.exception() if self.task.done() and not self.task.cancelled() else None

    def check(self):
        assert self.tokens == self.expected[: len(self.tokens)], "a wrong token"
        assert not self.finished or self.tokens == self.expected
        if self.error and not isinstance(self.error, KVRelayError):
            raise self.error

    def _send(self, worker, leg):
        fields = CompletionRequest(max_tokens=self.max_tokens, resume=list(self.tokens))
        job = Job(fields, self.name, 0, self.prompt, leg)
        self.worker = worker
        self.task = worker.loop.create_task(worker.generator.generate(job, self.receive))

    async def receive(self, delta):
        if delta.ticket:
            self.ticket = delta.ticket
        else:
            self.tokens += delta.token_ids
            self.finished = bool(delta.finish_reason)
