"""Lets a coroutine wait on a sequence that the scheduler moves along."""

import asyncio

from kvrelay.builtin.engine.sequence import Sequence, State
from kvrelay.core.sampling import SampledToken

_TOKENS_PER_TURN = 32


class Watcher:
    """It reads the sequence's state and queues nothing, so falling behind costs no memory."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._taken = 0
        self._changed = asyncio.Event()
        sequence.on_change = self._changed.set

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def leaves(self, *states: State) -> None:
        """Wait until it is in none of `states`. Raises the error that it ended with, if any."""
        while self.sequence.state in states:
            await self.changed()
        if self.sequence.error:
            raise self.sequence.error

    async def next_token(self) -> SampledToken:
        """Raises the error that it ended with, but only after every token that came before."""
        sequence = self.sequence
        if self._taken % _TOKENS_PER_TURN == 0 < self._taken < len(sequence.output):
            await asyncio.sleep(0)  # a slow reader that catches up must not hold the event loop
        while self._taken == len(sequence.output):
            if sequence.state is State.FINISHED:
                raise sequence.error or AssertionError("the sequence has no more tokens")
            await self.changed()
        self._taken += 1
        return sequence.output[self._taken - 1]
