"""What one worker and one link cost: a few coefficients, fitted to measured times."""

from pathlib import Path

import msgspec

from kvrelay.core.costs import Seconds, StepCosts
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import Positive, blocks_for


class Profile(StepCosts, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pool_tokens: Positive
    max_batch_size: Positive
    max_num_tokens: Positive
    longest_prompt: Positive  # that was measured
    request: Seconds  # of a plain request, outside its steps
    hand_off: Seconds  # of a request that is handed off, outside its steps
    per_moved_token: Seconds
    least_prefill_step: Seconds = 0  # the time to launch one, for which a GPU may have no graph

    def lone_prefill(self, tokens: int) -> float:
        steps = blocks_for(tokens, self.max_num_tokens)
        computing = steps * (self.step + self.per_prefill_step) + self.prefill(0, tokens)
        return max(computing, steps * self.least_prefill_step)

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
