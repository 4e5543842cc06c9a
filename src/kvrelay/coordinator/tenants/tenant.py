"""A tenant, and how a request stands in the queue."""

from dataclasses import dataclass
from hashlib import sha256

from kvrelay.core.hashing import root_digest

_MEMORY = 16  # requests over which the typical one is averaged


@dataclass(eq=False)
class Tenant:
    """It outlasts a reload of its settings."""

    name: str
    weight: float = 1
    priority: int = 0  # of a request that gives none, and the most urgent that one may give
    max_concurrent_requests: int | None = None
    typical_tokens: float = 1000  # of one choice, with its prompt
    _averaged: int = 0

    def salt(self, given: str | None) -> str:
        """It needs no secret, since no client's salt reaches a worker except through here."""
        return sha256(root_digest(self.name) + root_digest(given)).hexdigest()

    def learn(self, tokens: float) -> None:
        self._averaged = min(self._averaged + 1, _MEMORY)
        self.typical_tokens += (tokens - self.typical_tokens) / self._averaged


@dataclass(eq=False)
class Account:
    """The tokens that a tenant has had at one priority, divided by its weight."""

    served: float = 0


@dataclass(eq=False, slots=True)
class Standing:
    """One request's, which its choices share."""

    tenant: Tenant | None
    priority: int
    _account: Account | None = None
    _charged: float = 0

    @property
    def weight(self) -> float:
        return self.tenant.weight if self.tenant else 1

    def charge(self, account: Account) -> None:
        """A choice leaves the queue. Until its length is known, it counts as a typical one."""
        if self.tenant:
            cost = self.tenant.typical_tokens / self.tenant.weight
            account.served += cost
            self._account, self._charged = account, self._charged + cost

    def settle(self, tokens: int, choices: int) -> None:
        """The request is over, and has taken `tokens` in all."""
        if self._account:
            self._account.served += tokens / self.weight - self._charged
        if self.tenant and tokens:
            self.tenant.learn(tokens / choices)


ORDINARY = Standing(None, 0)  # of every request that has neither a tenant nor a priority
