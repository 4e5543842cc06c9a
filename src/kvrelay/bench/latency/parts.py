"""The four parts of a run. In each round of a part, every set-up has one turn."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from kvrelay.bench.latency.chats import Chats, Json
from kvrelay.bench.latency.counters import COMPUTED, LOADED, handed_off, wait_running
from kvrelay.bench.latency.report import Figure, Measured
from kvrelay.bench.latency.servers import FLEXIBLE, NO_PULLS, Setup
from kvrelay.core.errors import KVRelayError
from kvrelay.core.tasks import first_of, together
from kvrelay.loadgen.client import LatencySample, open_session
from kvrelay.loadgen.latency import percentile

Figures = dict[tuple[Figure, int], float]

SHORTEST_PROMPT = 64  # less would be nearly all chat template, which servers have cached
_ONLY_IN = {NO_PULLS: ["turns"], FLEXIBLE: ["idle", "busy", "turns"]}
_SHORT_ANSWER = 3  # so that the second token is not also the last
_STREAM_PROMPT, _STREAM_ANSWER = 256, 2048
_REQUESTS_A_CLIENT = 3
_CONVERSATIONS_AT_ONCE = 6  # more could push the first of them out of a cache


@dataclass(frozen=True)
class LatencyOptions:
    parts: Sequence[str]
    lengths: Sequence[int]
    histories: Sequence[int]
    turn_tokens: int
    streams: int
    clients: int
    input_tokens: int
    output_tokens: int
    rounds: int
    load_rounds: int


async def measure(
    setups: list[Setup], options: LatencyOptions, results: Measured, advance: Callable[[str], None]
) -> None:
    """The first set-up is the plain one."""
    async with open_session() as session:
        await (chats := Chats(session)).learn_model(setups[0].gen)
        for setup in setups:  # its links open, with nothing else under way
            async with handed_off(setup):
                await chats.send(setup, [chats.question(SHORTEST_PROMPT)], _SHORT_ANSWER)
        advance(f"measuring {'; '.join(setup.name for setup in setups)}")
        for part in options.parts:
            taking_part = [each for each in setups if part in _ONLY_IN.get(each.name, [part])]
            await getattr(_Parts(chats, taking_part, options, results), part)()
            advance(f"{part} is done")


@dataclass
class _Parts:
    chats: Chats
    setups: list[Setup]
    options: LatencyOptions
    results: Measured
    _conversations: dict[str, list[list[Json]]] = field(default_factory=lambda: defaultdict(list))

    async def idle(self) -> None:
        for length in self._fitting("a prompt", self.options.lengths, _SHORT_ANSWER):
            await self._take_turns(partial(self._first_tokens, length), self.options.rounds)

    async def busy(self) -> None:
        lengths = self._fitting("a prompt", self.options.lengths, _SHORT_ANSWER)
        if lengths and self._fitting("a stream's prompt", [_STREAM_PROMPT], _STREAM_PROMPT):
            await self._take_turns(partial(self._beside_streams, lengths), self.options.rounds)

    async def turns(self) -> None:
        new = self.options.turn_tokens
        for history in self._fitting("a history", self.options.histories, new + _SHORT_ANSWER):
            # All share the opening, so that a server prefills a long history only once.
            opening = self.chats.text(history - 2 * new)
            self._conversations.clear()
            await self._take_turns(partial(self._later_turn, history, opening), self.options.rounds)

    async def load(self) -> None:
        if self._fitting(
            "a load's prompt", [self.options.input_tokens], self.options.output_tokens
        ):
            await self._take_turns(self._many_clients, self.options.load_rounds, warm_up=False)

    async def _take_turns(
        self, turn: Callable[[Setup], Awaitable[Figures]], rounds: int, warm_up: bool = True
    ) -> None:
        for number in range(-warm_up, rounds):
            order = random.sample(self.setups, len(self.setups))  # none always follows another
            figures = {setup.name: await turn(setup) for setup in order}
            for row in figures[order[0].name] if number >= 0 else ():
                self.results.rounds[row].append({s.name: figures[s.name][row] for s in self.setups})

    def _fitting(self, what: str, lengths: Sequence[int], more: int) -> list[int]:
        limit = self.chats.max_tokens
        for length in (length for length in lengths if length + more > limit):
            self.results.note(
                f"skipped {what} of {length:,} tokens: with {more:,} more it is past "
                f"max_seq_len, which is {limit:,}"
            )
        return [length for length in lengths if length + more <= limit]

    async def _timed(
        self, setup: Setup, messages: list[Json]
    ) -> tuple[LatencySample, Counter[str]]:
        """Also returns where the prompt's tokens came from."""
        async with handed_off(setup) as spent:
            sample = await self.chats.send(setup, messages, _SHORT_ANSWER)
        return sample, spent

    async def _first_tokens(self, length: int, setup: Setup) -> Figures:
        sample, _ = await self._timed(setup, [self.chats.question(length)])
        second = sample.ttft + sum(sample.gaps[:1])  # all may have come in one event
        return {("first_token", length): sample.ttft, ("second_token", length): second}

    async def _beside_streams(self, lengths: list[int], setup: Setup) -> Figures:
        """Streams last for one turn, or they would slow the other set-ups on the same device."""
        may_stream, figures = asyncio.Event(), Figures()

        async def one_stream() -> NoReturn:
            await may_stream.wait()
            tokens = min(_STREAM_ANSWER, self.chats.max_tokens - _STREAM_PROMPT)
            await self.chats.send(setup, [self.chats.question(_STREAM_PROMPT)], tokens)
            raise KVRelayError(f"a stream of {setup.name} ended too soon: give fewer --length")

        async def requests() -> None:
            async with handed_off(setup, self.options.streams):
                may_stream.set()
            await wait_running(setup, self.options.streams)
            for length in lengths:
                sample, spent = await self._timed(setup, [self.chats.question(length)])
                figures["busy_first_token", length] = sample.ttft
                figures["busy_loaded", length] = spent[LOADED]

        await first_of(*(one_stream() for _ in range(self.options.streams)), requests())
        await wait_running(setup, 0)
        return figures

    async def _later_turn(self, history: int, opening: str, setup: Setup) -> Figures:
        new = self.options.turn_tokens
        if not (waiting := self._conversations[setup.name]):
            await self._timed(setup, [self.chats.question(new, opening)])  # now it is cached
            count = min(_CONVERSATIONS_AT_ONCE, self.options.rounds + 1)
            async with handed_off(setup, count):
                waiting += await together(self._first_turn(setup, opening) for _ in range(count))
        sample, spent = await self._timed(setup, [*waiting.pop(), self.chats.question(new)])
        return {
            ("later_turn", history): sample.ttft,
            ("later_turn_computed", history): spent[COMPUTED],
        }

    async def _first_turn(self, setup: Setup, opening: str) -> list[Json]:
        tokens, only = self.options.turn_tokens, [self.chats.answer_token]
        question = self.chats.question(tokens, opening)
        answer = await self.chats.send(setup, [question], tokens, allowed_token_ids=only)
        return [question, {"role": "assistant", "content": answer.text}]

    async def _many_clients(self, setup: Setup) -> Figures:
        options, samples = self.options, list[LatencySample]()

        async def client() -> None:
            for _ in range(_REQUESTS_A_CLIENT):
                messages = [self.chats.question(options.input_tokens)]
                samples.append(await self.chats.send(setup, messages, options.output_tokens))

        async with handed_off(setup, options.clients * _REQUESTS_A_CLIENT):
            start = time.perf_counter()
            await together(client() for _ in range(options.clients))
            rate = len(samples) / (time.perf_counter() - start)
        gap = percentile([gap for sample in samples for gap in sample.gaps] or [0], 99)
        return {("requests_per_s", options.clients): rate, ("p99_gap", options.clients): gap}
