"""Carries out one request's fault."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

from kvrelay.core.errors import KVRelayError
from kvrelay.core.faults import Action, Point
from kvrelay.testing.chaos.schedule import DISCONNECT, INJECTED, Fault
from kvrelay.testing.client import UNREACHABLE, Call
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server

T = TypeVar("T")

_PAUSE_MS = 400  # of a transfer, part-way through, so that a strike can land in it
_POLL = 0.02
_ADMIN_TIMEOUT = 2.0
_IN_TRANSFER = ("ctx.send", "ctx.chunk", "ctx.commit")


class Strike:
    """`arm` before the request is sent; then `land`, on another thread than the reader's."""

    def __init__(
        self, cluster: Cluster, fault: Fault, request_id: str, scale: float, out: set[Server]
    ) -> None:
        self._cluster = cluster
        self.fault = fault
        self._request_id = request_id
        self._rule_id = "" if fault.place == "events.publish" else request_id  # events have none
        self._scale = scale  # seconds that the longest delay or freeze lasts
        self._out = out  # workers that cannot answer now, shared by all strikes
        self._armed: list[Server] = []
        self.answered = threading.Event()
        self.fired = False
        self.mid_transfer = False

    def arm(self) -> None:
        fault = self.fault
        if fault.kind in INJECTED:
            point, action = cast(Point, fault.place), cast(Action, fault.action)
            self._add_rule(point, action, fault.length * self._scale * 1000)
        elif fault.mid_transfer:
            self._add_rule("ctx.chunk", "delay", _PAUSE_MS)

    def land(self, call: Call) -> None:
        sprung = self._wait_for_rule() if self._armed else None
        if self.fault.kind in INJECTED:
            self.fired = self._disarm() or sprung is not None
            self.mid_transfer = self.fired and self.fault.place in _IN_TRANSFER
            return
        try:
            receiver = self._receiver() if sprung else None
            self.mid_transfer = receiver is not None
            if self.fault.kind == DISCONNECT:
                self._disconnect(call)
            else:
                self._outage(sprung if self.fault.place == "ctx" else receiver)
        finally:
            self._disarm()

    def _add_rule(self, point: Point, action: Action, ms: float) -> None:
        # On every server that the request might reach. The first to fire disarms the others.
        rule = {"point": point, "action": action, "request_id": self._rule_id, "ms": ms, "count": 1}
        for server in self._cluster.servers_at(point):
            if self._ask(server, lambda s: s.post("/faults", rule, timeout=_ADMIN_TIMEOUT).ok()):
                self._armed.append(server)

    def _wait_for_rule(self) -> Server | None:
        while not self.answered.wait(_POLL):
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
        if server not in self._out:
            with contextlib.suppress(*UNREACHABLE):
                return question(server)
        return None

    def _disconnect(self, call: Call) -> None:
        stay = 0 if self.mid_transfer else self.fault.length**2 * 0.2
        if not self.answered.wait(stay):
            self.fired = True
            call.disconnect()

    def _outage(self, victim: Server | None) -> None:
        workers = self._cluster.ctx if self.fault.place == "ctx" else self._cluster.gen
        victim = victim or workers[self.fault.victim % len(workers)]
        self.fired = True
        self._out.add(victim)
        try:
            if self.fault.action == "freeze":
                victim.freeze()
                time.sleep(self.fault.length * self._scale)
                victim.thaw()
            elif self.fault.action == "kill":
                victim.restart()
            else:
                code = victim.terminate(self._cluster.config.drain_timeout_ms / 1000 + 30)
                victim.restart()
                if code:
                    raise KVRelayError(f"{victim.name} exited with code {code} on SIGTERM")
            self._cluster.wait_in_rotation(victim)
        finally:
            self._out.discard(victim)
