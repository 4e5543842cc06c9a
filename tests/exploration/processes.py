"""The real state machines, each wrapped as a process whose inputs and effects are plain values.

An input is the name of one of the process's methods, with arguments. An effect is the name of one
of the `World`'s, and goes to `emit`, which returns the world's answer.
"""

import itertools
from functools import partial
from typing import NamedTuple
from unittest import mock

import msgspec
from msgspec.structs import replace

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.layout import BlockTable, GroupLayout, KVLayout
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.protocol import base, commands, messages
from kvrelay.transfer.protocol.clock import STALL_SECONDS
from kvrelay.transfer.protocol.receiver import ReceiverProtocol
from kvrelay.transfer.protocol.sender import SenderProtocol

CONFIG = TransceiverConfig(kv_transfer_timeout_ms=1000)
POOL_BLOCKS = 64


class Violation(BaseException):
    """A rule is broken. It is no Exception, since the protocol logs what `free` raises."""


class Timer:
    def __init__(self, delay, callback):
        self.delay, self.callback = delay, callback

    def cancel(self):
        self.callback = None


class Clock:
    """A timer runs out only when it is told to, so timers can run out in any order."""

    now = 0.0

    def time(self):
        return self.now

    def call_later(self, delay, callback):
        self.newest = Timer(delay, callback)
        return self.newest

    def create_future(self):
        return Promise()

    def is_closed(self):
        return False

    def run_out(self, timer):
        self.now += 10 * CONFIG.timeout
        timer.callback()
        if self.newest.delay == STALL_SECONDS:  # a Deadline that is this late looks once more
            grace, self.newest = self.newest, timer
            grace.callback()


class Promise:
    """`on_settled` gets the receipt's payload, or None for an error."""

    on_settled = None

    def set_result(self, receipt):
        self.on_settled(receipt.payload)

    def set_exception(self, error):
        self.on_settled(None)

    def add_done_callback(self, callback):
        pass

    def exception(self):
        pass

    def cancelled(self):
        return False


class Kernels(NamedTuple):
    """A caller's event. The sender's kernels write the first `ready` blocks of an offer."""

    transfer: int
    ready: int = 0

    def query(self):
        return False


class Wire:
    def __init__(self, process, connection):
        self.process, self.connection = process, connection

    def send(self, message):
        """Durations and reasons decide nothing, and would make equal states look different."""
        match message:
            case messages.Ping():  # it only pushes back a timer, which here can run out anyway
                return
            case messages.Done():
                message = replace(message, seconds=0.0, hidden_seconds=0.0)
            case messages.Refuse():
                message = replace(message, reason="")
        self.process.emit("send", self.connection, msgspec.msgpack.encode(message))

    def close(self):
        self.process.links.pop(self.connection, None)
        self.process.emit("close", self.connection)


class Process:
    """It is also its state machine's `Memory`: a pool whose blocks hold one token each."""

    layout = KVLayout("float32", 1, (GroupLayout(layers=1, heads=1, head_dim=1),))
    itemsizes, capacities, aliases = (4,), (POOL_BLOCKS,), ()

    def __init__(self, protocol, epoch, **ports):
        self.clock, self.links, self.transfers, self.fences = Clock(), {}, {}, {}
        settings = {"model": "", "config": CONFIG, "backend": "UCX", "secret": None}
        with mock.patch.object(base, "new_id", lambda: epoch):  # noqa: PT008 (a Mock is slow)
            self.side = protocol(self, [self.command], self.clock, **settings, **ports)

    def take(self, name, *args):
        try:
            getattr(self, name)(*args)
        except Exception as error:
            raise Violation(f"the state machine raised {error!r}") from error
        if self.side.stats.in_flight != len(self.side.transfers()):
            raise Violation("stats.in_flight is not the number of transfers")
        self.transfers = {n: t for n, t in self.transfers.items() if t.state.name != "ENDED"}

    def timers(self):
        """Those that are running, by kind and by the number of their transfer or connection."""
        found = {}
        for number, transfer in self.transfers.items():
            found["timeout", number] = transfer.silence._timer
            found["max_lease", number] = getattr(transfer, "cap", None)
        for connection, link in self.links.items():
            found["link timeout", connection] = link.silence._timer
            found["heartbeat", connection] = link.heartbeat and link.heartbeat._timer
        return {name: timer for name, timer in found.items() if timer and timer.callback}

    # Memory.

    def check_thread(self):
        pass

    def check_unmoved(self):
        pass

    def after_kernels(self, job, event, then):
        if event:
            self.fences[event] = then
        else:
            then()

    # Inputs.

    def run_out(self, *timer):
        self.clock.run_out(self.timers()[timer])

    def end_kernels(self, transfer, ready):
        self.fences.pop((transfer, ready))()

    def release(self, number):
        self.transfers[number].release()

    def receive(self, connection, frame):
        link = self.links[connection]
        if frame is None:
            self.side.on_lost(link, ConnectionError("it closed the connection"))
            return
        try:
            self.side.on_message(link, self.parse(msgspec.msgpack.decode(frame)))
        except messages.ProtocolError as error:
            if "restarted" not in str(error):
                raise
            self.side.on_lost(link, error)


class Sender(Process):
    """It is also its `OwnWords`. `life` counts the restarts before it."""

    parse = staticmethod(messages.to_sender)

    def __init__(self, emit, life):
        self.emit, self.descriptor, self.words = emit, bytes([life]), itertools.count(1)
        super().__init__(SenderProtocol, f"life-{life}", table=self)
        self.side.on_report(0, commands.Listening(self.descriptor))

    def command(self, command):
        assert isinstance(command, commands.Listen)

    def add(self):
        word = 0, next(self.words)
        self.emit("add_word", word)
        return word

    def clear(self, word):
        self.emit("clear_word", word)

    # Inputs.

    def accept(self, connection):
        self.links[connection] = self.side.accept(Wire(self, connection), "receiver")

    def prefill(self, number, offer, ready, has_kernels):
        """The first `ready` blocks are written, or will be once the kernels have ended."""
        tables, payload = [BlockTable(offer.blocks)], b"%d" % number
        event = Kernels(number, ready) if has_kernels and ready else None
        if number not in self.transfers:
            free, prompt = partial(self.free, number), offer.prompt.encode()
            self.transfers[number] = lease = self.side.offer(
                *(tables if ready else None, len(prompt), prompt, free, payload),
                transfer_id=str(number),
                event=event,
            )
            lease.promise.on_settled = partial(self.settle, number)
        elif ready < len(offer.blocks):
            self.transfers[number].advance(tables, ready, event=event)
        else:
            self.transfers[number].finish(tables, payload, event=event)

    def free(self, number):
        self.emit("free_lease", number)

    def settle(self, number, payload):
        self.emit("settle_lease", number, payload)


class MappedTable(NamedTuple):
    process: "Receiver"
    life: int

    def holds(self, word):
        return self.process.emit("holds", self.life, word)

    def close(self):
        pass


class Receiver(Process):
    parse = staticmethod(messages.to_receiver)

    def __init__(self, emit, number):
        self.emit, self.number, self.dialled, self.lives = emit, number, 0, {}
        super().__init__(ReceiverProtocol, "receiver", dial=self.dial, map_table=self.map_table)

    def dial(self, ticket):
        self.dialled += 1
        self.emit("dial", connection := (self.number, self.dialled))
        return Wire(self, connection)

    def map_table(self, descriptor):
        return MappedTable(self, descriptor[0])

    def command(self, command):
        match command:
            case commands.Open(link):
                self.lives[link] = command.senders[0][0]
                self.emit("start_task", "open", link, 0, self.lives[link], ())
            case commands.Read(link, job):
                ours, theirs = (memoryview(b).cast("i") for b in (command.ours, command.theirs))
                blocks = tuple(zip(ours, theirs, strict=True))
                self.emit("start_task", "read", link, job, self.lives[link], blocks)
            case commands.Check(link, job, word):
                self.emit("start_task", "check", link, job, self.lives[link], word)
            case commands.Cancel(link, job):
                self.emit("cancel_tasks", link, job)
            case commands.Close(link):
                del self.lives[link]
                self.emit("cancel_tasks", link, None)

    # Inputs.

    def report(self, report):
        self.side.on_report(0, report)

    def claim(self, number, offer, life):
        ticket = Ticket(str(offer), f"life-{life}", *("127.0.0.1", 1), 1000)
        self.transfers[number] = claim = self.side.claim(ticket)
        self.links[claim.link.wire.connection] = claim.link
        claim.promise.on_settled = partial(self.settle, number)

    def pull(self, number, prompt, blocks, has_kernels):
        self.transfers[number].pull(
            [BlockTable(blocks)],
            num_tokens=len(prompt),
            digest=prompt.encode(),
            free=partial(self.free, number),
            event=Kernels(number) if has_kernels else None,
        )

    def free(self, number):
        self.emit("free_claim", number)

    def settle(self, number, payload):
        self.emit("settle_claim", number, payload)
