"""The little that is read of another project's replies, in the words of any route."""

from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.coordinator.proxy.request import UNREADABLE
from kvrelay.core.usage import Usage


class _Details(Struct):
    cached_tokens: int | None = None


class Counts(Struct):
    """A `usage` object."""

    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    # Anthropic's input_tokens leave these out.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def as_usage(self) -> Usage:
        details = self.prompt_tokens_details or self.input_tokens_details
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        apart = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        prompt = self.prompt_tokens or self.input_tokens + apart
        return Usage.of(prompt, self.completion_tokens or self.output_tokens, cached or 0)


class _ChoiceSummary(Struct):
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None


class Summary(Struct):
    """Of a whole reply. The rest is skipped over."""

    id: str | None = None
    choices: list[_ChoiceSummary] = []
    usage: Counts | None = None
    prompt_token_ids: list[int] | None = None  # a chat's; a completion's are in its choice
    kv_transfer_params: dict[str, Any] | None = None
    status: str | None = None  # a response's
    type: str | None = None
    stop_reason: str | None = None  # a message's

    @property
    def has_ended(self) -> bool:
        """Of a response, which in the background is answered before it has."""
        return self.status in ("completed", "incomplete")

    @property
    def is_aborted(self) -> bool:
        """A response that has ended without a token was aborted, whatever its status says."""
        if self.type == "message":
            return not self.stop_reason
        if self.has_ended and self.usage:
            return not self.usage.output_tokens
        return self.status == "cancelled" or "abort" in [c.finish_reason for c in self.choices]

    def counted(self) -> Usage | None:
        return self.usage.as_usage() if self.usage else None

    def prompt_tokens(self) -> list[int] | None:
        return self.prompt_token_ids or next((c.prompt_token_ids for c in self.choices), None)


_decode_summary = msgspec.json.Decoder(Summary).decode


def summarise(body: bytes) -> Summary:
    """Empty if it cannot be read, which is no reason to keep it from the client."""
    try:
        return _decode_summary(body)
    except UNREADABLE:
        return Summary()


def read_object(data: bytes) -> dict[str, Any]:
    """Likewise."""
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except UNREADABLE:
        return {}


def usage_of(counts: object) -> Usage | None:
    try:
        return msgspec.convert(counts, Counts).as_usage()
    except msgspec.ValidationError:
        return None
