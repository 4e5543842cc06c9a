"""What an SGLang server learns of a request's hand-off, which SGLang calls its room.

`bootstrap_host` is the only text that reaches SGLang's scheduler and means nothing to it. Its own
router puts the prefill server's host there, and the coordinator a `RoomParams` in JSON.
"""

import msgspec
from msgspec import Struct

from kvrelay.core.ticket import Id, Ticket


class RoomParams(Struct, frozen=True, omit_defaults=True):
    transfer_id: Id
    request_id: str
    ticket: Ticket | None = None  # without one, a decoder asks the prefill server

    @classmethod
    def read(cls, host: str | None, room: int, request_id: str) -> "RoomParams":
        try:
            return msgspec.json.decode(host or "", type=cls)
        except (msgspec.DecodeError, UnicodeError):
            return cls(str(room % 2**64), request_id)

    def fields(self) -> dict[str, object]:
        """Of both legs. A room is above 0, and fits in 63 bits."""
        room = int(self.transfer_id[:15], 16) + 1
        return {"bootstrap_host": msgspec.json.encode(self).decode(), "bootstrap_room": room}
