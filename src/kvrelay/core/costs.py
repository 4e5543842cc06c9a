"""What a worker's steps cost. A step is one forward pass over a batch."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(ge=0, le=3600)]


class StepCosts(Struct, frozen=True, kw_only=True):
    """A step costs `step`, and more for each thing that is in it."""

    step: Seconds
    per_sequence: Seconds  # that decodes
    per_context_token: Seconds  # of those sequences
    per_prompt_token: Seconds
    per_token_pair: Seconds  # a prompt token, and an earlier one that it attends to
    per_prefill_step: Seconds = 0  # one that has prompt tokens, for which a GPU may have no graph

    def decode(self, sequences: int, context_tokens: float) -> float:
        return sequences * self.per_sequence + context_tokens * self.per_context_token

    def prefill(self, start: int, stop: int) -> float:
        """Of the tokens alone."""
        pairs = (stop**2 - start**2) / 2
        return (stop - start) * self.per_prompt_token + pairs * self.per_token_pair


# Roughly a model of 8 billion parameters on one large GPU. It stands in until steps are timed.
USUAL_COSTS = StepCosts(
    step=5e-3, per_sequence=2e-5, per_context_token=3e-8, per_prompt_token=2e-5, per_token_pair=2e-9
)


class WorkReport(Struct, frozen=True):
    """What a worker has learnt from its steps."""

    costs: StepCosts | None = None
    # Of its last seconds.
    prefill_share: float = 0
    decode_share: float = 0
    # Of its last step.
    sequences: int = 0
    context_tokens: int = 0
