"""The leases that one attempt may have left on its ctx."""

from collections.abc import Container

from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.ticket import new_id


class Leases:
    def __init__(self, ctx: Member, request_id: str, timeout: float) -> None:
        """`timeout` is T, after which ctx ends a lease by itself."""
        self.ids: list[str] = []
        self.ctx = ctx
        self._request_id = request_id
        self.timeout = timeout

    def new(self) -> str:
        """A transfer id, known before ctx answers so that a release can overtake the prefill."""
        self.ids.append(transfer_id := new_id())
        return transfer_id

    def forget(self) -> None:
        """They were collected, or never taken."""
        self.ids = []

    def take(self) -> "Leases":
        """Move them to an object that outlives the attempt."""
        taken = Leases(self.ctx, self._request_id, self.timeout)
        taken.ids, self.ids = self.ids, []
        return taken

    def release_claims(self, gen: Member) -> None:
        for transfer_id in self.ids:
            gen.release(transfer_id, self._request_id, self.timeout)

    def release(self, but: Container[str] = ()) -> None:
        for transfer_id in self.ids:
            if transfer_id not in but:
                self.ctx.release(transfer_id, self._request_id, self.timeout)
        self.ids = [transfer_id for transfer_id in self.ids if transfer_id in but]
