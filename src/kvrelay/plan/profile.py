"""What one worker and one link cost: a few coefficients, fitted to measured times."""

from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import Positive, blocks_for

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step is one forward pass. It costs `step`, and more for each thing that is in it."""

    pool_tokens: Positive
    max_batch_size: Positive
    max_num_tokens: Positive
    longest_prompt: Positive  # that was measured
    step: Seconds
    per_sequence: Seconds  # that decodes
    per_context_token: Seconds  # of those sequences
    per_prompt_token: Seconds
    per_token_pair: Seconds  # a prompt token, and an earlier one that it attends to
    request: Seconds  # of a plain request, outside its steps
    hand_off: Seconds  # of a request that is handed off, outside its steps
    per_moved_token: Seconds

    def decode(self, sequences: int, context_tokens: int) -> float:
        return sequences * self.per_sequence + context_tokens * self.per_context_token

    def prefill(self, start: int, stop: int) -> float:
        return (stop - start) * self.per_prompt_token + (
            stop**2 - start**2
        ) / 2 * self.per_token_pair

    def lone_prefill(self, tokens: int) -> float:
        return blocks_for(tokens, self.max_num_tokens) * self.step + self.prefill(0, tokens)

    def save(self, path: Path) -> None:
        try:
            path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> "Profile":
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig"), type=cls, strict=False)
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise ConfigError(f"cannot read the profile {path}: {error}") from None
