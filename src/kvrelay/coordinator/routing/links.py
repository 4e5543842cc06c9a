"""What it costs one worker to pull KV from another, as measured by its recent pulls."""

# A link is taken to be ten times as fast as prefill, until pulls of about this size say otherwise.
ASSUMED_PRICE = 0.1
_ASSUMED_TOKENS = 1024
_KEPT_PER_PULL = 0.8
_HALF_LIFE_SECONDS = 60  # so that a link which was given up as slow is tried again


class LinkCost:
    """Costs are in tokens: those that the borrower could have computed in the same time."""

    def __init__(self) -> None:
        self._tokens = self._cost = self._measured_at = 0.0

    def price(self, now: float) -> float:
        """The cost of pulling one token. Above 1, computing it is quicker."""
        weight = self._weight(now)
        cost = ASSUMED_PRICE * _ASSUMED_TOKENS + weight * self._cost
        return cost / (_ASSUMED_TOKENS + weight * self._tokens)

    def record(self, tokens: int, cost: float, now: float) -> None:
        kept = _KEPT_PER_PULL * self._weight(now)
        self._tokens, self._cost = kept * self._tokens + tokens, kept * self._cost + cost
        self._measured_at = now

    def _weight(self, now: float) -> float:
        return float(0.5 ** (max(0.0, now - self._measured_at) / _HALF_LIFE_SECONDS))
