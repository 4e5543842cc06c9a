"""What lets a coordinator pass a worker's reply on without reading it.

A whole reply has its `LegReport` in `REPORT_HEADER`. In a stream a comment, the note, begins an
event: `OPENING_NOTE` for a chat's role, the report for the last chunk, and the ids of its tokens
for any other chunk that has some. That is the built-in engine's way. A server that cannot resume
an answer from its ids alone has `Bookmark`s for notes.
"""

from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.core.handoff import Timings
from kvrelay.core.usage import Usage

MAX_CHOICES = 128  # of one request: its prompts times n
REPORT_HEADER = "x-kvrelay-report"
OPENING_NOTE = b"opening"
BOOKMARKS_HEADER = b"x-kvrelay-bookmarks"  # asks for them. An error's text may quote the body


class Relayed(Struct, frozen=True):
    """Asks a worker for one choice of a client's request, written as the client is to get it."""

    choice: Annotated[int, Meta(ge=0, lt=MAX_CHOICES)]
    # The same for all choices and attempts.
    created: Annotated[int, Meta(ge=0, lt=2**53)]
    model: str


class LegReport(Struct, omit_defaults=True):
    """What the coordinator learns from a decode leg."""

    usage: Usage | None = None
    timings: Timings | None = None  # None if the worker gives them later, by `POST /outcomes`
    reply_id: str | None = None


class PromptSeen(Struct, array_like=True, frozen=True):
    """By the server that began an answer."""

    digest: str
    cached_tokens: int | None
    newly_cached_tokens: int | None


class Bookmark(Struct, array_like=True, omit_defaults=True):
    """One output of an engine. A note has one or more, each with a comma, ahead of their events."""

    tokens: list[int]
    characters: int  # of text
    prompt: PromptSeen | None = None  # in the first
