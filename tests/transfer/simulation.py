"""A virtual clock, network and ranks for the real state machines, so that a race is a short test.

Nothing happens by itself. `World.events()` lists all that could happen next, and the test picks.
The ranks copy real bytes between real pools, at the moment when a read lands: so, as with real
one-sided transports, a late read sees whatever the sender's blocks hold by then.
"""

import asyncio
import heapq
import itertools
import threading
from collections import deque
from dataclasses import dataclass

import msgpack
import msgspec
import numpy as np
import torch

from kvrelay.kernels import copy
from kvrelay.transfer.faults import FaultyReceiver, FaultySender
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.protocol import commands, messages
from kvrelay.transfer.protocol.receiver import ReceiverProtocol
from kvrelay.transfer.protocol.sender import SenderProtocol
from kvrelay.transfer.transport.lease_table import LeaseTable, MappedLeaseTable
from tests.transports import fake

# How a receiver reaches its senders. On one host it also maps their lease tables. Over RDMA a read
# needs nothing of the sender, and over TCP it needs the sender to be running.
LINKS = "one host", "rdma", "tcp"


class Timer:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class VirtualClock:
    """As much of an event loop as state machines and futures need."""

    def __init__(self):
        self.now = 0.0
        self._timers = []
        self._order = itertools.count()

    def time(self):
        return self.now

    def call_later(self, delay, callback, *args, context=None):
        timer = Timer(lambda: callback(*args))
        heapq.heappush(self._timers, (self.now + delay, next(self._order), timer))
        return timer

    def call_soon(self, callback, *args, context=None):
        return self.call_later(0, callback, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def advance(self, seconds=0.0):
        """Move on, running each timer and each future's callback at its own time."""
        until = self.now + seconds
        while self._timers and self._timers[0][0] <= until:
            self.now, _, timer = heapq.heappop(self._timers)
            if timer.callback:
                timer.callback()
        self.now = until


class Wire:
    """One end of a control connection. Its `outbox` is what has not reached the other end yet."""

    def __init__(self, node):
        self.node, self.link, self.other = node, None, None
        self.outbox = deque()
        self.closed = False

    def send(self, message):
        if not self.closed:
            self.outbox.append(message)

    def close(self):
        if not self.closed:
            self.closed = True
            self.outbox.append(None)

    def deliver(self, duplicate=False):
        message = self.outbox[0] if duplicate and self.outbox[0] else self.outbox.popleft()
        if message is None:
            self.other.lose()
        elif not self.other.closed:
            side = self.other.node.side
            parse = messages.to_sender if isinstance(side, SenderProtocol) else messages.to_receiver
            try:
                frame = msgpack.unpackb(msgspec.msgpack.encode(message))
                side.on_message(self.other.link, parse(frame))
            except messages.ProtocolError as error:
                side.on_lost(self.other.link, error)

    def lose(self):
        if not self.closed:
            self.node.side.on_lost(self.link, ConnectionError("it closed the connection"))

    def cut(self):
        """Lose the connection, and all that is on its way."""
        for end in self, self.other:
            end.outbox.clear()
            end.close() if end.closed else end.lose()


class Kernels:
    """An event that a test ends."""

    done = False

    def query(self):
        return self.done


class VirtualMemory:
    def __init__(self, pool):
        self.layout, self.check_unmoved = pool.layout, pool.check_unmoved
        self.itemsizes = [group.dtype.itemsize for group in pool.groups]
        self.capacities = [group.blocks for group in pool.groups]
        self.aliases, self._fences = pool.aliases, {}

    def check_thread(self):
        pass

    def after_kernels(self, job, event, then):
        if event is None and not self._fences.get(job):
            then()
        else:
            self._fences.setdefault(job, deque()).append((event, then))

    def events(self):
        for fences in self._fences.values():
            if fences and (fences[0][0] is None or fences[0][0].query()):
                yield "fence", lambda fences=fences: fences.popleft()[1]()


@dataclass(eq=False)
class Task:
    command: commands.Read | commands.Check
    begun: bool = False  # it can write
    cancelled: bool = False


class Rank:
    def __init__(self, node, number, pool):
        self.node, self.number, self.pool = node, number, pool
        self.links, self.unopened, self.tasks, self.reports = {}, [], [], deque()

    def __call__(self, command):
        match command:
            case commands.Listen():
                self.exposure = fake.FakeExposure(self.pool.regions)
                self.node.world.senders[self.exposure.descriptor] = self
                self.reports.append(commands.Listening(self.exposure.descriptor))
            case commands.Open():
                self.links[command.link] = command
                self.unopened.append(command.link)
            case commands.Read() | commands.Check():
                self.tasks.append(Task(command))
            case commands.Cancel():
                self._cancel([task for task in self.tasks if task.command.job == command.job])
            case commands.Close():
                self.unopened = [link for link in self.unopened if link != command.link]
                self._cancel([task for task in self.tasks if task.command.link == command.link])

    def writable_blocks(self):
        """(group, block) for each block that a read can still write."""
        reads = [task.command for task in self.tasks if task.begun]
        return {(read.group, int(block)) for read in reads for block in chunk_of(read).ours}

    def events(self):
        if self.reports:
            yield "report", lambda: self.node.side.on_report(self.number, self.reports.popleft())
        for link in self.unopened:
            if self._sender(link, 0).node.runs:
                yield "open", lambda link=link: self._open(link)
        for task in self.tasks:
            sender = self._sender(task.command.link, 0).node
            answers = not (sender.frozen and self.node.link == "tcp")
            if isinstance(task.command, commands.Check):
                if answers:
                    yield "check", lambda task=task: self._check(task)
            elif not task.begun:
                yield "start", lambda task=task: setattr(task, "begun", True)
            elif answers:
                yield "land", lambda task=task: self._land(task)
            if task.cancelled:
                yield "interrupt", lambda task=task: self._end(task, "it was stopped")

    def _sender(self, link, rank):
        return self.node.world.senders[self.links[link].senders[rank]]

    def _open(self, link):
        self.unopened.remove(link)
        kind = self.node.link
        self.reports.append(commands.Opened(link, ["virtual"], kind != "tcp", kind == "one host"))

    def _cancel(self, tasks):
        for task in tasks:
            task.cancelled = True
            if not task.begun:
                self._end(task, "it was cancelled")

    def _check(self, task):
        check, sender = task.command, self._sender(task.command.link, 0).node
        self.tasks.remove(task)
        error = "it is gone" if sender.dead else None
        self.reports.append(commands.Checked(check.job, sender.table.holds(check.word), error))

    def _land(self, task):
        read, chunk = task.command, chunk_of(task.command)
        sender = self._sender(read.link, read.source)
        if sender.node.dead:
            self._end(task, "it is gone")
            return
        (route,) = (r for r in self.links[read.link].routes if r[:2] == (read.group, read.source))
        theirs, ours = sender.pool.groups[read.group], self.pool.groups[read.group]
        if theirs.tokens_per_block == ours.tokens_per_block:
            reaching = sender.exposure.descriptor, self.pool.regions, threading.Event()
            pieces = Pattern(theirs.addressing, ours.addressing, route).pieces(chunk)
            fake.FakeConnection(*reaching).read(pieces)
        else:
            packed = torch.empty(len(chunk.ours) * route.block_bytes, dtype=torch.uint8)
            sent, filled = (
                range(h, h + route.heads) for h in (route.source_head, route.target_head)
            )
            shape = len(chunk.ours), ours.tokens_per_block
            copy.gathering(copy.Excerpt(theirs, chunk.theirs, sent, *shape, chunk.skip), packed)()
            copy.scattering(ours, chunk.ours, filled, packed)()
        self._end(task, None)

    def _end(self, task, error):
        self.tasks.remove(task)
        if isinstance(task.command, commands.Read):
            self.reports.append(commands.Ended(task.command.job, error))


def chunk_of(read):
    return Chunk(
        np.frombuffer(read.theirs, np.int32), np.frombuffer(read.ours, np.int32), read.skip
    )


class Node:
    """One process, with a clock of its own. `side` is its state machine."""

    def __init__(self, world, pools):
        self.world, self.clock, self.memory = world, VirtualClock(), VirtualMemory(pools[0])
        self.ranks = [Rank(self, number, pool) for number, pool in enumerate(pools)]
        self.frozen = self.dead = False

    def start(self, protocol, **settings):
        defaults = {"model": "", "backend": "UCX", "secret": None}
        self.side = protocol(self.memory, self.ranks, self.clock, **defaults | settings)

    @property
    def runs(self):
        return not (self.frozen or self.dead)

    def crash(self):
        self.dead = True
        for wire in self.world.wires:
            if wire.node is self:
                wire.close()


class World:
    def __init__(self):
        self.now = 0.0
        self.nodes, self.wires, self.senders = [], [], {}
        self._dialled = deque()

    def sender(self, *pools, **settings):
        """One pool for each rank. `settings` are config, model, secret and faults."""
        node = self._node(pools)
        node.table = LeaseTable()
        protocol = FaultySender if "faults" in settings else SenderProtocol
        node.start(protocol, table=node.table, **settings)
        node.side.address = "node", len(self.nodes)
        return node

    def receiver(self, *pools, link="one host", **settings):
        node = self._node(pools)
        node.link = link

        def dial(ticket):
            wire = Wire(node)
            self._dialled.append((wire, ticket))
            return wire

        protocol = FaultyReceiver if "faults" in settings else ReceiverProtocol
        node.start(protocol, dial=dial, map_table=MappedLeaseTable.open, **settings)
        return node

    def events(self):
        """(name, action) for all that can happen now without time passing."""
        found = [("connect", self._connect)] if self._dialled else []
        for wire in self.wires:
            if wire.outbox and wire.other.node.runs:
                found.append((type(wire.outbox[0]).__name__, wire.deliver))
        for node in self.nodes:
            if node.runs:
                found += [event for part in (*node.ranks, node.memory) for event in part.events()]
        return found

    def do(self, event):
        event[1]()
        self.advance(0)

    def run(self, *, until=None, skip=()):
        """Do all that can be done, but the events in `skip`, stopping before one named `until`."""
        while events := [event for event in self.events() if event[0] not in skip]:
            if events[0][0] == until:
                return
            self.do(events[0])

    def advance(self, seconds):
        """Only timers run. A frozen node's run when it has thawed."""
        self.now += seconds
        for node in self.nodes:
            if node.runs:
                node.clock.advance(self.now - node.clock.now)

    def run_for(self, seconds, *, step=0.05, skip=()):
        for _ in range(round(seconds / step)):
            self.run(skip=skip)
            self.advance(step)
        self.run(skip=skip)

    def _node(self, pools):
        self.nodes.append(Node(self, pools))
        self.nodes[-1].clock.now = self.now
        return self.nodes[-1]

    def _connect(self):
        near, ticket = self._dialled.popleft()
        sender = self.nodes[ticket.port - 1]
        links = (link for link in near.node.side.links if link.ticket is ticket)
        near.link = None if near.closed else next(links)
        near.other = far = Wire(sender)
        far.other = near
        self.wires += near, far
        if sender.dead:
            far.close()
        else:
            far.link = sender.side.accept(far, f"node:{self.nodes.index(near.node) + 1}")
