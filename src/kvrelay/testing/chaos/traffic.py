"""The requests that a seed stands for: lone prompts, crowds that share a prefix, conversations."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

Message = tuple[int, ...]  # token ids that any vocabulary has
Messages = tuple[Message, ...]  # a prompt holds these, with the answer to each but the last

_LONGEST = 320
_CROWD = 6
_TURNS = 4
COMMON_SALTS = None, "common-0", "common-1"  # under any other, a prompt is at first in no cache
# At the edges of a block, and as short and as long as they come.
EDGES: list[Messages] = [(tuple(32 + i % 95 for i in range(n)),) for n in (1, 31, 32, 33, _LONGEST)]


@dataclass(frozen=True)
class ChaosRequest:
    number: int
    messages: Messages
    salt: str | None
    stream: bool
    together: int = 1  # how many are sent at once, from this one on
    follows: int | None = None  # the request whose answer it waits for


def make_traffic(rng: random.Random, count: int) -> list[ChaosRequest]:
    """From a few dozen prompts, since each needs a reference. A new salt makes one cold again."""
    return list(itertools.islice(_requests(rng), count))


def _requests(rng: random.Random) -> Iterator[ChaosRequest]:
    def text(shortest: int, longest: int) -> Message:
        return tuple(rng.choices(range(32, 127), k=rng.randint(shortest, longest)))

    def request(messages: Messages, salt: str | None, **order: int) -> ChaosRequest:
        return ChaosRequest(next(numbers), messages, salt, rng.random() < 0.5, **order)

    prefixes = [text(100, _LONGEST - 40) for _ in range(2)]
    crowds = [[prefix + text(1, 40) for _ in range(_CROWD)] for prefix in prefixes]
    scripts = [(text(40, 120), *(text(5, 45) for _ in range(_TURNS - 1))) for _ in range(3)]
    lone = [*EDGES, *((text(2, _LONGEST),) for _ in range(6))]
    lone += [(prefixes[0][: rng.randrange(100)] + text(1, 200),) for _ in range(6)]

    numbers = itertools.count()
    talking: list[
        tuple[ChaosRequest, Messages]
    ] = []  # each open conversation's last turn, and script
    for salt in map(str, itertools.count()):
        draw = rng.random()
        if draw < 0.15:
            crowd = rng.sample(rng.choice(crowds), rng.randint(3, _CROWD))
            for place, prompt in enumerate(crowd):
                yield request((prompt,), salt, together=1 if place else len(crowd))
        elif draw < 0.45:
            yield request(rng.choice(lone), rng.choice([salt, salt, *COMMON_SALTS]))
        elif draw < 0.6 or not talking:
            script = rng.choice(scripts)[: rng.randint(2, _TURNS)]
            yield (turn := request(script[:1], salt))
            talking.append((turn, script))
        else:
            last, script = talking.pop(0)
            yield (
                turn := request(script[: len(last.messages) + 1], last.salt, follows=last.number)
            )
            if turn.messages != script:
                talking.append((turn, script))
