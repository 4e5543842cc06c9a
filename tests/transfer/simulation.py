"""A virtual clock, network and UCX for the real Leases and Claims, so that a race is a short test.

Nothing happens by itself. `World.events()` lists all that could happen next, and the test picks.
The movers copy real bytes between real pools, at the moment when the receive completes: so, as with
real zero-copy transports, a late read sees whatever the sender's blocks hold by then.
"""

import asyncio
import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field

import msgpack
import msgspec
import numpy as np
import torch

from kvrelay.kernels import copy
from kvrelay.transfer import messages, moves
from kvrelay.transfer.claims import Claims
from kvrelay.transfer.leases import Leases

INCOMING = moves.Receive, moves.Read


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
            parse = messages.to_sender if isinstance(side, Leases) else messages.to_receiver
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


@dataclass(eq=False)
class Task:
    move: object
    begun: bool = False  # a send is posted, or a receive is
    taken: bool = False  # a send's message has been received or drained


@dataclass
class Channel:
    peers: list
    opened: bool = False
    closing: bool = False
    tasks: list = field(default_factory=list)
    drains: list = field(default_factory=list)
    arrived: dict = field(default_factory=dict)  # by tag: the sending mover, and its task


class Mover:
    def __init__(self, node, rank, pool):
        self.node, self.rank, self.pool = node, rank, pool
        self.channels = {}
        self.reports = deque()

    def __call__(self, command):
        channel = self.channels.get(command.channel)
        match command:
            case moves.Open():
                self.channels[command.channel] = Channel(command.peers)
            case moves.Close():
                channel.closing = True
            case moves.Map():
                self.reports.append(moves.Mapped(command.channel, True))
            case moves.Move():
                channel.tasks.append(Task(command))
            case moves.Drain():
                channel.drains.append(command.tag)
            case moves.Cancel():
                for task in [t for t in channel.tasks if t.move.job == command.job]:
                    if task.begun and command.overdue:
                        self.reports.append(moves.Broken(command.channel, "overdue"))
                    elif not task.begun:
                        self._end(channel, task, ok=False)
                        if isinstance(task.move, INCOMING):
                            channel.drains.append(task.move.tag)

    def writable_blocks(self):
        """(group, block) for each block that a posted receive can still write."""
        tasks = [task for channel in self.channels.values() for task in channel.tasks]
        receives = [t.move for t in tasks if t.begun and isinstance(t.move, INCOMING)]
        return {(move.group, int(block)) for move in receives for block in blocks_of(move)}

    def events(self):
        if self.reports:
            yield "report", lambda: self.node.side.on_report(self.rank, self.reports.popleft())
        for number, channel in self.channels.items():
            if channel.closing:
                yield "close", lambda n=number: self._close(n)
            elif not channel.opened:
                yield "open", lambda n=number: self._open(n)
            if channel.opened:
                yield from self._move_events(channel)

    def _move_events(self, channel):
        for tag in channel.drains:
            if tag in channel.arrived:
                yield "drain", lambda tag=tag: self._drain(channel, tag)
        for task in channel.tasks:
            if not isinstance(task.move, INCOMING):
                if not task.begun and not channel.closing:
                    yield "post", lambda task=task: self._post(channel, task)
                elif task.taken:
                    yield "sent", lambda task=task: self._end(channel, task, ok=True)
            elif task.begun:
                yield "land", lambda task=task: self._land(channel, task)
            elif task.move.tag in channel.arrived and not channel.closing:
                yield "match", lambda task=task: setattr(task, "begun", True)

    def _open(self, number):
        workers = self.node.world.workers
        address = str(len(workers)).encode()
        workers[address] = self.channels[number]
        self.channels[number].opened = True
        self.reports.append(moves.Opened(number, address))

    def _close(self, number):
        channel = self.channels.pop(number)
        for task in list(channel.tasks):
            self._end(channel, task, ok=False)

    def _post(self, channel, task):
        task.begun = True
        lent = isinstance(task.move, moves.Lend)
        for peer in channel.peers if lent else [channel.peers[task.move.target]]:
            self.node.world.workers[peer].arrived[task.move.tag] = self, task
        self.reports.append(moves.Posted(task.move.job, task.move.tag, "virtual"))

    def _drain(self, channel, tag):
        channel.drains.remove(tag)
        channel.arrived.pop(tag)[1].taken = True

    def _land(self, channel, task):
        source, sending = channel.arrived.pop(task.move.tag)
        send, receive = sending.move, task.move
        if isinstance(receive, moves.Read):
            what = receive.group, receive.origin_head, receive.heads, receive.origin, receive.nbytes
            how = len(blocks_of(receive)), self.pool.layout.tokens_per_block, receive.skip
            send = moves.Send(0, 0, 0, *what, self.rank, *how)
        assert send.nbytes == receive.nbytes
        packed = torch.empty(send.nbytes, dtype=torch.uint8)
        shape = {"count": send.count, "tokens_per_block": send.tokens_per_block, "skip": send.skip}
        copy.gather(
            source.pool.groups[send.group], blocks_of(send), heads_of(send), packed, **shape
        )
        copy.scatter(self.pool.groups[receive.group], blocks_of(receive), heads_of(receive), packed)
        sending.taken = True
        self._end(channel, task, ok=True)

    def _end(self, channel, task, ok):
        channel.tasks.remove(task)
        self.reports.append(moves.Done(task.move.job, task.move.tag, ok))


def blocks_of(move):
    return np.frombuffer(move.blocks, np.int32)


def heads_of(move):
    return range(move.first_head, move.first_head + move.heads)


class Node:
    """One process, with a clock of its own. `side` is its Leases or its Claims."""

    def __init__(self, world, pools):
        self.world, self.clock = world, VirtualClock()
        self.movers = [Mover(self, rank, pool) for rank, pool in enumerate(pools)]
        self.frozen = self.dead = False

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
        self.nodes, self.wires, self.workers = [], [], {}
        self._dialled = deque()

    def sender(self, *pools, model="", **settings):
        """One pool for each rank. `settings` are config, secret, faults and can_map."""
        node = self._node(pools)
        node.side = Leases(pools[0], node.movers, node.clock, model=model, **settings)
        node.side.address = "node", len(self.nodes)
        return node

    def receiver(self, *pools, model="", **settings):
        node = self._node(pools)

        def dial(ticket):
            wire = Wire(node)
            self._dialled.append((wire, self.nodes[ticket.port - 1]))
            return wire

        node.side = Claims(pools[0], node.movers, node.clock, model=model, dial=dial, **settings)
        return node

    def events(self):
        """(name, action) for all that can happen now without time passing."""
        found = [("connect", self._connect)] if self._dialled else []
        for wire in self.wires:
            if wire.outbox and wire.other.node.runs:
                found.append((type(wire.outbox[0]).__name__, wire.deliver))
        for node in self.nodes:
            if node.runs:
                found += [event for mover in node.movers for event in mover.events()]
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
        near, sender = self._dialled.popleft()
        near.link = next((link for link in near.node.side.links if link.wire is near), None)
        near.other = far = Wire(sender)
        far.other = near
        self.wires += near, far
        if sender.dead:
            far.close()
        else:
            far.link = sender.side.accept(far, f"node:{self.nodes.index(near.node) + 1}")
