"""Sends the extra traffic that overloads a cluster: bursts, and bodies that are costly to read."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from kvrelay.http.sockets import raise_file_limit
from kvrelay.testing.chaos.answers import ChaosCase, Outcome, judge
from kvrelay.testing.client import UNREACHABLE
from kvrelay.testing.server import Server

_LONG_PROMPTS = 32
_MESSAGE = b'{"role":"user","content":""},'
_CHAT = b'{"max_tokens":1,"n":%d,"messages":[%s{"role":"user","content":"Hi"}]%s}'


def _many_lists(count: int) -> bytes:
    return _CHAT % (128, b"", b',"chat_template_kwargs":{"x":[%s[]]}' % (b"[]," * count))


def _deep_lists(count: int) -> bytes:
    return _CHAT % (1, b"", b',"chat_template_kwargs":{"x":%s%s}' % (b"[" * count, b"]" * count))


def _many_messages(count: int) -> bytes:
    return _CHAT % (32, _MESSAGE * count, b"")


def _long_message(count: int) -> bytes:
    return _CHAT % (32, b'{"role":"user","content":"%s"},' % (b"a word " * count), b"")


# Each with its largest count, which still fits the default max_body_bytes.
_HEAVY_BODIES = (
    (_many_lists, 330_000),
    (_deep_lists, 10_000),
    (_many_messages, 270_000),
    (_long_message, 1_000_000),
)


class Overload:
    """One burst or heavy body at a time. `tally` hears each request's id, outcome and error."""

    def __init__(
        self,
        coordinator: Server,
        cases: Collection[ChaosCase],
        long_answer: ChaosCase | None,
        burst: int,
        patience: float,
        tally: Callable[[str, Outcome, str], None],
    ) -> None:
        self._coordinator = coordinator
        self._shortest = min(cases, key=lambda case: len(case.prompt))
        self.longest = max(cases, key=lambda case: len(case.prompt))
        self._long_answer, self._burst = long_answer, burst
        self._patience = patience
        self._tally = tally
        self.ended_at = 0.0  # infinite while one lasts

    def send_burst(self, name: str, times: int = 1, then: Callable[[], None] | None = None) -> None:
        """`then` is called when all have been sent."""
        self._send_all(name, self._shortest, times * self._burst, then)

    def send_long_prompts(self, name: str) -> None:
        self._send_all(name, self.longest, min(self._burst, _LONG_PROMPTS), None)

    def send_streams(self, name: str, count: int, then: Callable[[], None]) -> None:
        """`then` is called when all have begun."""
        assert self._long_answer
        self._send_all(name, self._long_answer, count, then, stream=True)

    def _send_all(
        self,
        name: str,
        case: ChaosCase,
        count: int,
        then: Callable[[], None] | None,
        stream: bool = False,
    ) -> None:
        """Send them all before reading any reply."""
        raise_file_limit()
        calls = {}
        with self._lasting():
            for request_id in (f"{name}-{number}" for number in range(count)):
                try:
                    calls[request_id] = case.send(
                        self._coordinator, request_id, self._patience, request_id, stream
                    )
                except UNREACHABLE as error:
                    self._tally(request_id, "failed", type(error).__name__)
            for call in calls.values() if stream else ():
                with suppress(*UNREACHABLE):  # `judge` meets it again
                    _ = call.status  # which comes with the first token
            if then:
                then()
            for request_id, call in calls.items():
                self._tally(request_id, *judge(call, case))

    def send_heavy_body(self, name: str, shape: int, weight: float) -> None:
        """Half the weights give the largest body. The others lie on both sides of any limit."""
        make, most = _HEAVY_BODIES[shape % len(_HEAVY_BODIES)]
        body, request_id = make(round(most ** min(1, 0.5 + weight))), f"{name}-heavy"
        headers = {"X-Request-Id": request_id}
        with self._lasting():
            try:
                call = self._coordinator.call(
                    "POST", "/v1/chat/completions", body, headers=headers, timeout=self._patience
                )
            except UNREACHABLE as error:
                self._tally(request_id, "failed", type(error).__name__)
            else:
                self._tally(request_id, *judge(call, None))

    @contextmanager
    def _lasting(self) -> Iterator[None]:
        self.ended_at = math.inf
        try:
            yield
        finally:
            self.ended_at = time.monotonic()
