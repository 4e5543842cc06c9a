"""Places each request where it does the least harm, whole or split between two workers.

Workers stand in a fixed line, and KV is handed only down it. So no worker can wait for blocks that
it has itself leased to the one that it waits for, whichever router chose either hand-off.

Nothing assigns roles. Streams are drawn to the end of the line, and a prefill does least harm where
there are none. So the workers sort themselves, and stay sorted until the traffic changes.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from kvrelay.coordinator.routing.candidate import C, Candidate
from kvrelay.coordinator.routing.flexible.harm import Aims, Harm
from kvrelay.coordinator.routing.flexible.outlook import Outlook, Usual
from kvrelay.coordinator.routing.links import ASSUMED_PRICE, RecentCost
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.query import Query, Sources
from kvrelay.coordinator.routing.router import RoutedLeg
from kvrelay.coordinator.routing.traffic import Traffic

_MEMORY = 50  # running averages look back about so many requests
_OUTLIER = 30  # a prefill counts in its average as no more than this many usual ones
_HAND_OFF_STEPS = 3  # for which a decoder takes a request in, besides the copy
# The harm of a stream on a worker that the streams could do without, and again if prefill needs it.
_STREAM_PRICE = 0.4


@dataclass(eq=False, slots=True)
class PlacedLeg(RoutedLeg[C]):
    """A prefill, a stream, or a whole request, which is both."""

    stream_tokens: int | None = None  # of its prompt, while it is a stream

    def note_prefilled(self, now: float) -> None:
        self.candidate.workload.end_prefill(self, now)

    def finish(self, now: float, ok: bool = True) -> None:
        workload = self.candidate.workload
        if self.stream_tokens is not None:
            workload.streams -= 1
            workload.prompt_tokens -= self.stream_tokens
        elif ok:
            self.note_prefilled(now)
        workload.forget_prefill(self, now)
        self.stream_tokens = None
        RoutedLeg.finish(self, now, ok)


class Placement(NamedTuple, Generic[C]):
    leg: PlacedLeg[C]
    is_split: bool  # if so, the leg is its prefill, and `pick_gen` comes after that
    reason: str


class _Option(NamedTuple, Generic[C]):
    harm: float
    worker: C
    outlook: Outlook
    sources: Sources
    gen: Outlook | None  # as things stand, if it is split


class FlexibleRouter:
    def __init__(self, aims: Aims) -> None:
        self._aims = aims
        self._usual, self._replies = Usual(), 1
        self._hand_offs, self._traffic = RecentCost(), Traffic()

    def place(
        self,
        lines: Sequence[Sequence[C]],
        decoders: Container[C],
        prompt: Prompt,
        now: float,
        lenders: Sequence[Candidate] = (),
    ) -> Placement[C]:
        """The workers of one line would compute the same KV. Some must be `decoders`."""
        query, harm = Query(prompt, now, self._traffic, lenders), self._harm(lines)
        options = [each for line in lines for each in self._options(line, decoders, query, harm)]
        best = min(options, key=lambda option: option.harm)
        length, sources = max(1, prompt.length), best.sources
        leg = self._begin(best.worker, prompt, now, decodes=not best.gen)
        leg.cached_tokens, leg.pull = sources.cached, sources.pull if best.gen else None
        start = sources.cached + (sources.pulled if best.gen else 0)
        seconds = best.outlook.prefill_seconds(min(start, length - 1), length)
        best.worker.workload.add_prefill(leg, seconds, now)
        usual = self._usual.prefill_seconds
        seconds = min(seconds, _OUTLIER * max(usual, harm.step))
        self._usual = self._usual._replace(prefill_seconds=usual + (seconds - usual) / _MEMORY)
        return Placement(leg, bool(best.gen), _reason(best, options))

    def pick_gen(
        self, line: Sequence[C], gens: Sequence[C], prompt: Prompt, now: float
    ) -> PlacedLeg[C]:
        """Of `gens`, which are in `line` after the one that has prefilled."""
        outlooks = dict(zip(line, self._outlooks(line, self._harm([line]), now), strict=True))
        harms = {
            g: outlooks[g].harm_of_stream(prompt.length) + outlooks[g].harm_of_load for g in gens
        }
        gen = min(reversed(gens), key=harms.__getitem__)
        copy = self._copy_in_tokens(prompt.length, now)
        gen.workload.add_copy(copy * gen.workload.costs.per_prompt_token, now)
        return self._begin(gen, prompt, now, decodes=True)

    def note_reply(self, tokens: float) -> None:
        self._replies, usual = min(_MEMORY, self._replies + 1), self._usual.output_tokens
        self._usual = self._usual._replace(
            output_tokens=usual + (max(1, tokens) - usual) / self._replies
        )

    def note_copy(self, gen: Candidate, tokens: int, seconds: float, now: float) -> None:
        """A hand-off's copy has held its request up for so long."""
        if per_token := gen.workload.costs.per_prompt_token:
            self._hand_offs.add(tokens, seconds / per_token, now)

    def _copy_in_tokens(self, length: int, now: float) -> float:
        """How many tokens a gen could prefill during the hand-off of such a prompt."""
        return length * self._hand_offs.mean(ASSUMED_PRICE, now)

    def _options(
        self, line: Sequence[C], decoders: Container[C], query: Query, harm: Harm
    ) -> Iterator[_Option[C]]:
        """From the end of the line, so that the best gen after each worker is known by its turn."""
        length, gen, gen_harm = max(1, query.length), None, math.inf
        copy = self._copy_in_tokens(length, query.now)
        outlooks = self._outlooks(line, harm, query.now)
        for worker, outlook in zip(reversed(line), reversed(outlooks), strict=True):
            sources = query.sources(worker)
            if gen and "ctx" in worker.roles:
                start = min(sources.cached + sources.pulled, length - 1)
                pull = sources.pull.seconds if sources.pull and sources.pulled else 0
                ttft = outlook.time_to_prefill(start, length) + pull
                ttft += _HAND_OFF_STEPS * gen.costs.step
                ttft += copy * gen.costs.per_prompt_token
                total = harm.of_ttft(ttft) + outlook.harm_to_others(start, length) + gen_harm
                yield _Option(total, worker, outlook, sources, gen)
            if worker in decoders:
                start, own = min(sources.cached, length - 1), outlook.harm_of_stream(length)
                total = harm.of_ttft(outlook.time_to_prefill(start, length)) + own
                yield _Option(
                    total + outlook.harm_to_others(start, length), worker, outlook, sources, None
                )
                if own + outlook.harm_of_load < gen_harm:
                    gen, gen_harm = outlook, own + outlook.harm_of_load

    def _outlooks(self, line: Sequence[C], harm: Harm, now: float) -> list[Outlook]:
        """Streams last, so they keep to few workers even while no prompt needs the others."""
        outlooks = [Outlook(worker.workload, self._usual, harm, now) for worker in line]
        spare = len(line) - max(1, sum(each.fullness for each in outlooks))
        if not self._aims.tpot:  # then nobody has allowed them to be any slower
            spare = min(1, spare)
        needed = min(len(line) - 1, sum(each.prefill_share for each in outlooks))
        for place, outlook in enumerate(outlooks):
            claims = (min(1, max(0, workers - place)) for workers in (spare, needed))
            outlook.stream_price = _STREAM_PRICE * sum(claims)
        return outlooks

    def _harm(self, lines: Sequence[Sequence[C]]) -> Harm:
        return Harm(self._aims, min(each.workload.costs.step for line in lines for each in line))

    def _begin(self, worker: C, prompt: Prompt, now: float, decodes: bool) -> PlacedLeg[C]:
        leg = PlacedLeg(worker, 0, prompt.keys(worker.index.tokens_per_block))
        worker.begin(leg, 0, leg.keys, now)
        if decodes:
            leg.stream_tokens = prompt.length
            worker.workload.streams += 1
            worker.workload.prompt_tokens += prompt.length
        return leg


def _reason(best: _Option[C], options: list[_Option[C]]) -> str:
    if gen := best.gen:
        if gen.streams > best.outlook.streams:
            return "split: its prefill would have paused the decoder's streams"
        return "split: its prefill ends sooner on another worker than its decoder"
    if not any(option.gen for option in options):
        return "whole: no two workers can share it"
    if best.sources.cached > min(option.sources.cached for option in options):
        return "whole: this worker has its prefix"
    if not best.outlook.streams:
        return "whole: its prefill pauses no stream"
    return "whole: a hand-off would cost more than the pause that its prefill gives"
