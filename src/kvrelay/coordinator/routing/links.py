"""What it costs to move KV to a worker, as measured by recent transfers."""

from weakref import WeakKeyDictionary

# A link is taken to be ten times as fast as prefill, until copies of about this size say otherwise.
ASSUMED_PRICE, ASSUMED_TOKENS = 0.1, 1024
_KEPT_PER_SAMPLE = 0.8
_HALF_LIFE_SECONDS = 60  # so that a link which was given up as slow is tried again


class RecentCost:
    """The cost of one unit. As its samples age, it returns to the cost that is assumed."""

    def __init__(self, assumed_units: float = ASSUMED_TOKENS) -> None:
        self._assumed_units = assumed_units
        self._units = self._cost = self._measured_at = 0.0

    def mean(self, assumed: float, now: float) -> float:
        weight = self._weight(now)
        cost = assumed * self._assumed_units + weight * self._cost
        return cost / (self._assumed_units + weight * self._units)

    def add(self, units: float, cost: float, now: float) -> None:
        kept = _KEPT_PER_SAMPLE * self._weight(now)
        self._units, self._cost = kept * self._units + units, kept * self._cost + cost
        self._measured_at = now

    def _weight(self, now: float) -> float:
        return float(0.5 ** (max(0.0, now - self._measured_at) / _HALF_LIFE_SECONDS))


class _LinkCosts:
    def __init__(self) -> None:
        self.per_token, self.delay = RecentCost(), RecentCost(assumed_units=0.5)
        self.is_open = False


class PullCosts:
    """One borrower's, in seconds. A pull takes a copy, and a delay that no size makes shorter:
    the request for the loan, and the engines' steps before and after the copy.
    """

    def __init__(self, assumed_delay: float = 0, are_ignored: bool = False) -> None:
        self._assumed_delay, self.are_ignored = assumed_delay, are_ignored
        self._links = WeakKeyDictionary[object, _LinkCosts]()  # by lender
        self._handed_off = self._handing_off = 0.0  # tokens, and their seconds

    def per_token(self, lender: object, computing: float, now: float) -> float:
        """A link that has carried no pull lately is taken to be like those of the hand-offs."""
        assumed = ASSUMED_PRICE * computing * ASSUMED_TOKENS + self._handing_off
        assumed /= ASSUMED_TOKENS + self._handed_off
        link = self._links.get(lender)
        return link.per_token.mean(assumed, now) if link else assumed

    def delay(self, lender: object, now: float) -> float:
        link = self._links.get(lender)
        return link.delay.mean(self._assumed_delay, now) if link else self._assumed_delay

    def note_hand_off(self, tokens: float, seconds: float) -> None:
        """Of one from the borrower. These never age, since the next request brings another."""
        kept = 0.5 ** (tokens / (16 * ASSUMED_TOKENS))
        self._handed_off = kept * self._handed_off + tokens
        self._handing_off = kept * self._handing_off + seconds

    def note_copy(self, lender: object, tokens: int, seconds: float, now: float) -> None:
        self._links.setdefault(lender, _LinkCosts()).per_token.add(tokens, seconds, now)

    def note_delay(self, lender: object, seconds: float, now: float) -> None:
        link = self._links.setdefault(lender, _LinkCosts())
        if link.is_open:  # the first pull also sets its link up, which no other will have to
            link.delay.add(1, seconds, now)
        link.is_open = True
