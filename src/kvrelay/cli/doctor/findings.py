"""What a check has to say."""

from typing import Literal, NamedTuple

Level = Literal["ok", "note", "warning", "problem"]  # only a problem fails the command


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    mends: tuple[str, ...] = ()
