"""All that lies between the processes: callers, connections, ranks, pools and the lease table.

The rules of a hand-off are checked here, as each effect happens. An event is the name of a method,
with arguments. A subclass runs the processes, and whoever drives it picks the events.
"""

from abc import ABC, abstractmethod
from bisect import insort
from typing import NamedTuple

import msgspec

from kvrelay.transfer.protocol import commands
from tests.exploration.processes import Violation

SENDER = 0
# Effects on memory that other processes can see. Those processes can act between any two of them.
SHARED = {"clear_word", "holds", "free_lease"}
# The worst that has happened in a run.
NOTHING, RELEASES, FAILURES = range(3)
CONNECT, END = b"connect", None  # the first and the last thing on a connection


class Lease(NamedTuple):
    ready: int = -1  # blocks that prefill has announced; -1 before the offer
    life: int = 0
    settled: bool = False
    freed: bool = False
    collected: bool = False


class Task(NamedTuple):
    """What a receiver's rank is doing."""

    process: int
    kind: str  # open, read or check
    link: int
    job: int
    life: int  # of the sender
    what: tuple  # a read's (our block, their block) pairs, or a check's word
    cancelled: bool = False


def require(condition, broken_rule):
    if not condition:
        raise Violation(broken_rule)


class World(ABC):
    # Each is a list of values that never change, so that a state is quick to copy and compare.
    STATE = (
        *("history", "leases", "claims", "source", "holds_on", "targets"),
        *("words", "channels", "tasks", "reports", "kernels", "busy"),
    )

    def __init__(self, scenario, link):
        self.scenario, self.link = scenario, link
        offers, claims = scenario.offers, scenario.claims
        processes = 1 + max(claim.receiver for claim in claims)
        self.width = max(len(offer.blocks) for offer in offers)
        self.contents = [[(b, o.prompt[: i + 1]) for i, b in enumerate(o.blocks)] for o in offers]
        self.history = [0, NOTHING]  # the sender's life, and the worst so far
        self.leases = [Lease()] * len(offers)
        self.claims = ["new"] * len(claims)  # then claimed, pulled, failed, and ended
        self.source = [""] * (1 + max(max(offer.blocks) for offer in offers))
        self.holds_on = [()] * len(self.source)  # what each lease on a block needs it to hold
        self.targets = [""] * (self.width * len(claims))  # each claim has its own blocks
        self.words = []  # (life, word)
        self.channels = []  # (connection, the process that it leads to, frames on their way)
        self.tasks, self.kernels = [], []
        self.reports = [()] * processes
        self.busy = [None] * processes  # true for a process that is in the middle of a step

    @abstractmethod
    def step(self, process, *input):
        """Give a process an input, and carry out its effects."""

    @abstractmethod
    def timers(self, process): ...

    @abstractmethod
    def replace_sender(self, life): ...

    def do(self, event):
        getattr(self, event[0])(*event[1:])

    # What can happen next.

    def events(self):
        """All that can happen without a fault. Only if there is nothing else does T pass."""
        busy = self.busy
        found = [("resume", process) for process, paused in enumerate(busy) if paused]
        found += self._callers()
        found += [("deliver", c, to) for c, to, frames in self.channels if frames and not busy[to]]
        found += [("report", p) for p, queue in enumerate(self.reports) if queue and not busy[p]]
        for task in self.tasks:
            if not (self.link == "tcp" and busy[SENDER]):
                found.append(("finish_task", task))
            if task.cancelled:
                found.append(("interrupt", task))
        for process, number, ready in self.kernels:
            if not busy[process] and (process, number, ready - 1) not in self.kernels:
                found.append(("end_kernels", process, number, ready))
        return found or [
            ("wait", process, *timer)
            for process in range(len(busy))
            for timer in self.timers(process)
            if timer[0] == "timeout"
        ]

    def _callers(self):
        offers, claims, _ = self.scenario
        if not self.busy[SENDER]:
            for number, lease in enumerate(self.leases):
                if lease.settled or lease.ready == len(offers[number].blocks):
                    continue
                if lease.ready >= 0 or self._has_room(number):
                    yield "prefill", number
        for number, stage in enumerate(self.claims):
            if stage == "ended" or self.busy[claims[number].receiver]:
                continue
            if stage == "claimed":
                yield "pull", number
            elif stage == "new" and self.leases[claims[number].offer].ready >= 0:
                yield "claim", number

    def faults(self):
        """All that can go wrong now. A timer that runs out early stands for any slow peer."""
        idle = [process for process, paused in enumerate(self.busy) if not paused]
        found = [("run_out", process, *timer) for process in idle for timer in self.timers(process)]
        if SENDER in idle:
            found += [("release", SENDER, number) for number in self._holders()]
            found += [("restart",)] * (self.history[0] == 0)
        for number, (claim, stage) in enumerate(
            zip(self.scenario.claims, self.claims, strict=True)
        ):
            if stage in ("claimed", "pulled") and claim.receiver in idle:
                found.append(("release", claim.receiver, number))
            elif stage == "new" and self.leases[claim.offer].ready >= 0:
                found.append(("lose_ticket", number))
        found += [("cut", c) for c, to, frames in self.channels if to and END not in frames]
        return found + [("fail_task", task) for task in self.tasks]

    def check_final(self):
        """For a state in which nothing more can happen."""
        for number, lease in enumerate(self.leases):
            require(lease.settled and lease.freed, f"lease {number} never ends")
            require(lease.collected or self.history[1], f"lease {number} failed without a fault")
        for number, stage in enumerate(self.claims):
            require(stage == "ended", f"claim {number} stays {stage} for ever")
        require(all(life != self.history[0] for life, _ in self.words), "a word is never cleared")

    # The callers' events.

    def prefill(self, number):
        offer, lease = self.scenario.offers[number], self.leases[number]
        if lease.ready < 0:
            for block, content in self.contents[number]:
                self.holds_on[block] += (content,)
        ready = lease.ready + 1 if offer.streamed else len(offer.blocks)
        self.leases[number] = Lease(ready, self.history[0], collected=lease.collected)
        if self.scenario.has_kernels and ready:
            insort(self.kernels, (SENDER, number, ready))
        else:
            self._write(number, ready)
        self.step(SENDER, "prefill", number, offer, ready, self.scenario.has_kernels)

    def claim(self, number):
        claim, self.claims[number] = self.scenario.claims[number], "claimed"
        self.step(claim.receiver, "claim", number, claim.offer, self.leases[claim.offer].life)

    def pull(self, number):
        claim, self.claims[number] = self.scenario.claims[number], "pulled"
        if self.scenario.has_kernels:
            insort(self.kernels, (claim.receiver, number, 0))
        prompt = self._prompt(number)
        blocks = range(self.width * number, self.width * number + len(prompt))
        self.step(claim.receiver, "pull", number, prompt, tuple(blocks), self.scenario.has_kernels)

    def end_kernels(self, process, number, ready):
        self.kernels.remove((process, number, ready))
        if process == SENDER and not self.leases[number].freed:
            self._write(number, ready)
        self.step(process, "end_kernels", number, ready)

    def release(self, process, number):
        self.history[1] = max(self.history[1], RELEASES)
        self.step(process, "release", number)

    def lose_ticket(self, number):
        self.history[1], self.claims[number] = FAILURES, "ended"

    def _prompt(self, number):
        claim = self.scenario.claims[number]
        return claim.prompt or self.scenario.offers[claim.offer].prompt

    def _holders(self):
        return [n for n, lease in enumerate(self.leases) if lease.ready >= 0 and not lease.freed]

    def _has_room(self, number):
        for block, content in self.contents[number]:
            if self.holds_on[block] and self.holds_on[block][0] != content:
                return False
        return True

    def _write(self, number, ready):
        for block, content in self.contents[number][:ready]:
            self.source[block] = content

    # What the callers are told.

    def settle_lease(self, _, number, payload):
        lease = self.leases[number]
        require(not lease.settled, f"lease {number} is settled twice")
        require(payload is None or lease.collected, f"lease {number} has a receipt, but no claim")
        self.leases[number] = lease._replace(settled=True)

    def free_lease(self, _, number):
        require(not self.leases[number].freed, f"lease {number} is freed twice")
        self.leases[number] = self.leases[number]._replace(freed=True)
        for block in self.scenario.offers[number].blocks:
            self.holds_on[block] = self.holds_on[block][1:]
            if not self.holds_on[block]:
                self.source[block] = ""  # its next owner writes at once

    def settle_claim(self, _, number, payload):
        stage, offer = self.claims[number], self.scenario.claims[number].offer
        require(stage in ("claimed", "pulled"), f"claim {number} is settled twice")
        if payload is None:
            self.claims[number] = "failed" if stage == "pulled" else "ended"
            return
        prompt, first = self._prompt(number), self.width * number
        got = self.targets[first : first + len(prompt)]
        wanted = [prompt[: i + 1] for i in range(len(prompt))]
        require(got == wanted, f"claim {number} has a receipt for {got}, in place of {wanted}")
        require(payload == b"%d" % offer, f"claim {number} has another lease's payload")
        require(not self.leases[offer].collected, f"ticket {offer} has worked twice")
        self.leases[offer] = self.leases[offer]._replace(collected=True)
        self._hand_back(number)

    def free_claim(self, _, number):
        stage = self.claims[number]
        require(stage == "failed", f"`free` is called for claim {number}, which is {stage}")
        self._hand_back(number)

    def _hand_back(self, number):
        reads = [task.what for task in self.tasks if task.kind == "read"]
        require(
            all(ours // self.width != number for blocks in reads for ours, _ in blocks),
            f"claim {number}'s blocks are handed back while a read can write them",
        )
        self.claims[number] = "ended"
        self.targets[self.width * number : self.width * (number + 1)] = [""] * self.width

    # Time, and the sender's life.

    def wait(self, process, *timer):
        require(self.history[1] == FAILURES, "nothing has failed, yet only a timeout ends the wait")
        self.step(process, "run_out", *timer)

    def run_out(self, process, *timer):
        if timer[0] != "heartbeat":
            self.history[1] = FAILURES
        self.step(process, "run_out", *timer)

    def restart(self):
        """Its blocks and leases die with it. Its table lives on in those who have mapped it."""
        for number in self._holders():
            self.leases[number] = self.leases[number]._replace(settled=True, freed=True)
        self.history[:] = self.history[0] + 1, FAILURES
        self.source[:], self.holds_on[:] = [""] * len(self.source), [()] * len(self.source)
        self.kernels[:] = [kernels for kernels in self.kernels if kernels[0] != SENDER]
        for connection, to, frames in list(self.channels):
            if to == SENDER and CONNECT not in frames:
                self.close(SENDER, connection)
        self.replace_sender(self.history[0])

    # The lease table.

    def add_word(self, _, word):
        self.words.append((self.history[0], word))

    def clear_word(self, _, word):
        self.words.remove((self.history[0], word))

    def holds(self, _, life, word):
        return (life, word) in self.words

    # Control connections. Each is named by its receiver and a count, and has two channels.

    def dial(self, process, connection):
        insort(self.channels, (connection, SENDER, (CONNECT,)))
        insort(self.channels, (connection, process, ()))

    def send(self, process, connection, frame):
        for i, (name, to, frames) in enumerate(self.channels):
            if name == connection and to != process and END not in frames:
                self.channels[i] = name, to, (*frames, frame)

    def close(self, process, connection):
        self.send(process, connection, END)
        self.channels[:] = [c for c in self.channels if c[:2] != (connection, process)]

    def deliver(self, connection, to):
        i = self._channel(connection, to)
        frames = self.channels[i][2]
        self.channels[i] = connection, to, frames[1:]
        if frames[0] == CONNECT:
            self.step(to, "accept", connection)
        else:
            self.step(to, "receive", connection, frames[0])

    def cut(self, connection):
        """All that is on its way is lost. Each end finds out in its own time."""
        self.history[1] = FAILURES
        self.channels[:] = [
            (name, to, (END,) if name == connection else frames)
            for name, to, frames in self.channels
            if not (name == connection and CONNECT in frames)
        ]

    def _channel(self, connection, to):
        return next(i for i, c in enumerate(self.channels) if c[0] == connection and c[1] == to)

    # The receivers' ranks.

    def start_task(self, process, *task):
        insort(self.tasks, Task(process, *task))

    def cancel_tasks(self, process, link, job):
        """A cancelled read can still land."""
        for i, task in enumerate(self.tasks):
            if (task.process, task.link) == (process, link) and job in (None, task.job):
                self.tasks[i] = task._replace(cancelled=True)

    def finish_task(self, task):
        if task.life != self.history[0]:
            self.interrupt(task)
        elif task.kind == "open":
            kind = self.link != "tcp", self.link == "one host"
            self._end_task(task, commands.Opened(task.link, ("virtual",), *kind))
        elif task.kind == "check":
            is_live = self.holds(task.process, task.life, task.what)
            self._end_task(task, commands.Checked(task.job, is_live, None))
        else:
            for ours, theirs in task.what:
                self.targets[ours] = self.source[theirs]
            self._end_task(task, commands.Ended(task.job, None))

    def interrupt(self, task):
        reports = {
            "open": commands.Unreachable(task.link, "failed"),
            "check": commands.Checked(task.job, False, "failed"),
            "read": commands.Ended(task.job, "failed"),
        }
        self._end_task(task, reports[task.kind])

    def fail_task(self, task):
        self.history[1] = FAILURES
        self.interrupt(task)

    def report(self, process):
        report, self.reports[process] = self.reports[process][0], self.reports[process][1:]
        self.step(process, "report", report)

    def _end_task(self, task, report):
        self.tasks.remove(task)
        self.reports[task.process] += (report,)

    # For people.

    def describe(self, event):
        """An event that is about to happen."""
        match event:
            case "deliver", connection, to:
                frame = self.channels[self._channel(connection, to)][2][0]
                if frame in (CONNECT, END):
                    return f"{name_of(to)} sees a connection {'open' if frame else 'close'}"
                return f"{name_of(to)} gets {msgspec.msgpack.decode(frame)[0]}"
            case "report", process:
                return f"{name_of(process)} hears {self.reports[process][0]}"
            case "finish_task" | "interrupt" | "fail_task" as name, task:
                verb = {"finish_task": "ends", "interrupt": "is stopped", "fail_task": "fails"}
                return f"{name_of(task.process)}'s {task.kind} {verb[name]}"
            case "wait" | "run_out", process, kind, number:
                owner = "connection" if isinstance(number, tuple) else _transfer(process)
                return f"{name_of(process)}'s {kind} runs out for {owner} {number}"
            case "release", process, number:
                return f"{_transfer(process)} {number} is released"
            case "end_kernels", process, number, _:
                return f"kernels end for {_transfer(process)} {number}"
            case "resume", process:
                return f"{name_of(process)} goes on"
        return _PHRASES[event[0]].format(*event[1:])


_PHRASES = {
    "prefill": "prefill offers blocks under lease {}",
    "claim": "claim {} is made",
    "pull": "claim {} is pulled",
    "lose_ticket": "the ticket for claim {} is lost",
    "cut": "connection {} is cut",
    "restart": "the sender restarts",
}


def name_of(process):
    return f"receiver {process}" if process else "the sender"


def _transfer(process):
    return "claim" if process else "lease"
