"""Server-sent events as inference servers write them: one line of data, and bare line feeds."""

from collections.abc import AsyncIterator, Iterable

import msgspec

from kvrelay.http.client import Response

END = b"\n\n"
DONE = b"data: [DONE]"


async def read_events(response: Response) -> AsyncIterator[list[bytes]]:
    """The events that each read completes, less their `END`. One that is cut short is dropped."""
    partial = bytearray()
    while data := await response.read():
        partial += data
        # Only the new bytes are searched, so that a long event takes linear time.
        if (end := partial.rfind(END, max(0, len(partial) - len(data) - 1))) >= 0:
            events = bytes(partial[:end]).split(END)
            del partial[: end + len(END)]
            yield events


def data_of(event: bytes) -> bytes:
    """Nothing for a comment, which is only a sign of life."""
    return event.partition(b"data: ")[2]


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data)


def joined(events: Iterable[bytes]) -> bytes:
    """As they are sent."""
    return END.join([*events, b""])
