"""Carries out one request's fault."""

import contextlib
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar, cast

from kvrelay.core.faults import Action, Point
from kvrelay.testing.chaos.handicaps import few_descriptors, slow_link
from kvrelay.testing.chaos.membership import Membership
from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.chaos.overload import Overload
from kvrelay.testing.chaos.schedule import BURST, DISCONNECT, HEAVY, SLOW_LINK, STARVE, Fault
from kvrelay.testing.client import UNREACHABLE, Call
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server

T = TypeVar("T")

_PAUSE_MS = 400  # of a transfer, part-way through, so that a strike can land in it
_POLL = 0.02
_STREAMS_A_GEN = 3
_ADMIN_TIMEOUT = 2.0
_IN_TRANSFER = ("ctx.send", "ctx.chunk", "ctx.commit", "lender")


class Strike:
    """`arm` before the request is sent; `begin` once it is, and `finish` when it is answered."""

    def __init__(
        self,
        cluster: Cluster,
        fault: Fault,
        request_id: str,
        scale: float,
        retries: int,
        outages: Outages,
        overload: Overload,
    ) -> None:
        self._cluster = cluster
        self.fault = fault
        self._request_id = request_id
        self._rule_id = "" if fault.place == "events.publish" else request_id  # events have none
        self._seconds = fault.length * scale  # that a delay or a freeze lasts
        self._retries = retries
        self._outages = outages
        self._overload = overload
        self._armed: list[Server] = []
        self._thread = ThreadPoolExecutor(1)
        self._landing: Future[None] | None = None
        self._answered = threading.Event()
        self.fired = False
        self.mid_transfer = False

    def arm(self, send_to: Callable[[Server], Call]) -> None:
        """`send_to` sends the request's prompt straight to a worker."""
        if self.fault.place == "lender":
            self._ask(self._lender, lambda lender: send_to(lender).reply())
        if not (point := self.fault.point):
            return
        if self.fault.is_injected:
            self._add_rule(point, cast(Action, self.fault.action), self._seconds * 1000)
        else:
            self._add_rule(point, "delay", _PAUSE_MS)

    def begin(self, call: Call) -> None:
        """A request that is sent again is not struck again."""
        self._landing = self._landing or self._thread.submit(self._land, call)

    def finish(self) -> BaseException | None:
        """Wait for the fault to end. Returns what went wrong with carrying it out."""
        self._answered.set()
        self._thread.shutdown()
        if self._landing:
            return self._landing.exception()
        self._disarm()
        return None

    @property
    def _lender(self) -> Server:
        return self._cluster.gen[self.fault.victim % len(self._cluster.gen)]

    def _land(self, call: Call) -> None:
        sprung = self._wait_for_rule() if self._armed else None
        if self.fault.is_injected:
            self.fired = self._disarm() or sprung is not None
            self.mid_transfer = self.fired and self.fault.place in _IN_TRANSFER
            return
        try:
            receiver = self._receiver() if sprung else None
            self.mid_transfer = receiver is not None
            if self.fault.kind == DISCONNECT:
                self._disconnect(call)
            elif self.fault.place == "lender":
                self.fired = self.mid_transfer = sprung is not None
                if sprung:
                    self._outages.strike(sprung, self.fault.action, self._seconds)
            else:
                self.fired = True
                self._disturb(sprung if self.fault.place == "ctx" else receiver)
        finally:
            self._disarm()

    def _add_rule(self, point: Point, action: Action, ms: float) -> None:
        rule = {"point": point, "action": action, "request_id": self._rule_id, "ms": ms, "count": 1}
        servers = (
            [self._lender] if self.fault.place == "lender" else self._cluster.servers_at(point)
        )
        # The first rule to fire disarms the others, but a quick retry can meet one before that.
        if self.fault.is_injected and 0 < self._retries < len(servers):
            servers = random.Random(self.fault.victim).sample(servers, self._retries)
        for server in servers:
            if self._ask(server, lambda s: s.post("/faults", rule, timeout=_ADMIN_TIMEOUT).ok()):
                self._armed.append(server)

    def _wait_for_rule(self) -> Server | None:
        while not self._answered.wait(_POLL):
            for server in self._armed:
                if self._has_fired(server, "GET"):
                    return server
        return None

    def _disarm(self) -> bool:
        return sum(self._has_fired(server, "DELETE") for server in self._armed) > 0

    def _has_fired(self, server: Server, method: str) -> bool:
        path = f"/faults?request_id={self._rule_id}"
        reply = self._ask(server, lambda s: s.call(method, path, timeout=_ADMIN_TIMEOUT).reply())
        return reply is not None and any(rule["fired"] for rule in reply.ok().body["rules"])

    def _receiver(self) -> Server | None:
        """The gen that is pulling this request's blocks now."""
        for gen in self._cluster.gen:
            transfers = self._ask(gen, lambda s: s.transfers(timeout=_ADMIN_TIMEOUT)) or ()
            if any(
                t["request_id"] == self._request_id and t["state"] == "moving" for t in transfers
            ):
                return gen
        return None

    def _ask(self, server: Server, question: Callable[[Server], T]) -> T | None:
        if server not in self._outages.out:
            with contextlib.suppress(*UNREACHABLE):
                return question(server)
        return None

    def _disconnect(self, call: Call) -> None:
        stay = 0 if self.mid_transfer else self.fault.length**2 * 0.2
        if not self._answered.wait(stay):
            self.fired = True
            call.disconnect()

    def _disturb(self, worker: Server | None) -> None:
        """`worker` is the one in the fault's role that has this request, if that is known."""
        fault, cluster = self.fault, self._cluster
        if fault.kind == BURST:
            self._overload.send_burst(self._request_id)
        elif fault.kind == HEAVY:
            self._overload.send_heavy_body(self._request_id, fault.victim, fault.length)
        elif fault.kind == STARVE:
            self._outages.starve(1 + self._seconds, fault.victim)
        elif fault.place == "coordinator":
            self._outages.strike(cluster.coordinator, fault.action, self._seconds)
        else:
            workers = cluster.ctx if fault.role == "ctx" else cluster.gen
            self._disturb_worker(worker or workers[fault.victim % len(workers)], workers)

    def _disturb_worker(self, worker: Server, workers: list[Server]) -> None:
        """`workers` are all of its role."""
        cluster, outages, overload = self._cluster, self._outages, self._overload
        if self.fault.action == "leave":
            Membership(cluster, outages, workers).leave(worker, self._seconds)
        elif self.fault.action == "swap":
            with Membership(cluster, outages, workers).alone(worker) as swap:
                overload.send_burst(self._request_id, then=swap)
        elif self.fault.action == "descriptors":
            with few_descriptors(outages, worker):
                overload.send_burst(self._request_id, times=len(workers))
        elif self.fault.place == "stream":
            strike = partial(outages.strike, worker, self.fault.action, self._seconds)
            overload.send_streams(self._request_id, _STREAMS_A_GEN * len(workers), then=strike)
        elif self.fault.kind == SLOW_LINK:
            with slow_link(cluster, outages, worker, len(overload.longest.prompt)):
                overload.send_long_prompts(self._request_id)
        else:
            outages.strike(worker, self.fault.action, self._seconds)
