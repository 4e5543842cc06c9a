"""An answer's counts of tokens, as replies and timelines give them."""

from msgspec import Struct


class PromptDetails(Struct):
    cached_tokens: int = 0


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails | None = None

    @classmethod
    def of(cls, prompt: int, completion: int, cached: int = 0) -> "Usage":
        return cls(prompt, completion, prompt + completion, PromptDetails(min(cached, prompt)))

    @classmethod
    def total(cls, choices: list["Usage"], n: int) -> "Usage":
        """A prompt counts once, though each of its `n` choices has it."""
        prompts = choices[::n]
        return cls.of(
            sum(usage.prompt_tokens for usage in prompts),
            sum(usage.completion_tokens for usage in choices),
            sum(usage.cached_tokens for usage in prompts),
        )

    @property
    def cached_tokens(self) -> int:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else 0
