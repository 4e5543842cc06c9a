"""One request's picks under `roles: flexible`."""

from time import monotonic

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.coordinator.relay.picker import AllFull, NoWorker, Picks, with_room
from kvrelay.coordinator.routing.flexible.router import FlexibleRouter
from kvrelay.coordinator.routing.prompt import Prompt


class FlexiblePicks(Picks):
    def pick_ctx(self, pairing: Pairing) -> Member | None:
        request, timeline, started = self.request, self._timeline, monotonic()
        if pairing.problem:
            raise NoWorker(pairing.problem)
        gens = self._able("gen", [gen for gen in pairing.gens if request.only_gen in (None, gen)])
        if why_whole := self._why_whole():
            lines = [[gen] for gen in gens]
        else:
            ctxs = (ctx for ctx in with_room(pairing.paired["ctx"]) if ctx not in pairing.gens)
            able = {*gens, *(ctx for ctx in ctxs if len(request.tokens) < ctx.longest)}
            lines = [[worker for worker in line if worker in able] for line in pairing.lines]
        prompt = self._prompt
        leg, is_split, reason = self._router.place(lines, {*gens}, prompt, started, self._lenders())
        timeline.placement = why_whole or reason
        worker = self._take("ctx" if is_split else "gen", leg, started)
        return worker if is_split else None

    def finish(self, ok: bool) -> None:
        if ok:
            self._note_reply(self.routes["gen"].candidate)
        super().finish(ok)

    def _why_whole(self) -> str | None:
        if not self.request.hands_off:
            return "whole: such a request cannot be handed off"
        return "whole: a retry risks no hand-off" if self._timeline.attempts else None

    def gens_for(self, ctx: Member) -> list[Member]:
        """Also for a ctx that has left the rotation, as one that drains honours its leases."""
        model = self.request.model
        pairing = self.picker.fleet.pairing(model)
        for line in pairing.lines:
            if not line[0].mismatch(ctx, model):
                gens = {*pairing.gens}
                return [worker for worker in line if worker in gens and worker.place > ctx.place]
        return []

    def _pick_gen(self, ctx: Member, gens: list[Member]) -> Member:
        try:
            started, able = monotonic(), self._able("gen", gens)
        except (AllFull, NoWorker):  # its retry is whole, and so may go up the line
            raise Interrupted("no worker after the one that prefilled could decode") from None
        lines = self.picker.fleet.pairing(self.request.model).lines
        line = next(line for line in lines if able[0] in line)
        return self._take("gen", self._router.pick_gen(line, able, self._prompt, started), started)

    def _note_reply(self, gen: Member) -> None:
        timings, usage = self._timeline.timings, self._timeline.usage
        if usage:
            self._router.note_reply(usage.completion_tokens)
        elif timings.decode_ms:  # a stream that gives no counts
            work, costs = gen.status.work, gen.workload.costs
            step = costs.step + costs.decode(work.sequences, work.context_tokens)
            self._router.note_reply(timings.decode_ms / 1000 / step)

    @property
    def _prompt(self) -> Prompt:
        if self.request.tokens:
            return self._prompts["ctx"]
        gens = self.picker.fleet.pairing(self.request.model).gens
        most = max((gen.longest for gen in gens), default=0)  # an image has far more bytes
        return Prompt.of_length(min(most, self.request.likely_tokens))

    @property
    def _router(self) -> FlexibleRouter:
        assert self.picker.flexible
        return self.picker.flexible
