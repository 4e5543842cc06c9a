"""Visits every state that a scenario can reach with at most so many faults."""

import contextlib
import gc
from functools import cache, partial

from tests.exploration.machines import QUESTIONS, Machine
from tests.exploration.processes import Receiver, Sender, Violation
from tests.exploration.world import SENDER, SHARED, World, name_of


class Counterexample(Exception):
    def __init__(self, title, violation, events):
        steps = [f"{number:4}. {event}" for number, event in enumerate(events, 1)]
        super().__init__("\n".join([f"{title}: {violation}", *steps]))


@cache
def machine(process, life):
    """Shared by all searches, since an input says all that a process needs to know."""
    if process == SENDER:
        return Machine(partial(Sender, life=life))
    return Machine(partial(Receiver, number=process))


class SearchedWorld(World):
    """Each process is a state's number. One that is busy has (input, answers, effects done)."""

    STATE = (*World.STATE, "states")

    def __init__(self, scenario, link):
        super().__init__(scenario, link)
        self.states = [0] * len(self.busy)
        self._parts = [getattr(self, name) for name in self.STATE]

    def save(self):
        return tuple(map(tuple, self._parts))

    def load(self, state):
        for part, saved in zip(self._parts, state, strict=True):
            part[:] = saved

    def timers(self, process):
        return self._machine(process).timers[self.states[process]]

    def replace_sender(self, life):
        self.states[SENDER] = 0

    def step(self, process, *input):
        self.busy[process] = input, (), 0
        self.resume(process)

    def resume(self, process):
        """Up to the next effect on shared memory that follows anything which others can see."""
        (input, answers, done), was_seen = self.busy[process], False
        while True:
            effects, state = self._machine(process).step(self.states[process], input, answers)
            for name, *args in effects[done:]:
                if was_seen and name in SHARED:
                    self.busy[process] = input, answers, done
                    return
                answer = getattr(self, name)(process, *args)
                done, was_seen = done + 1, was_seen or name in SHARED or name in ("send", "close")
                if name in QUESTIONS:
                    answers += (answer,)
            if state is not None:
                self.states[process], self.busy[process] = state, None
                return

    def next_effect(self, process):
        input, answers, done = self.busy[process]
        return self._machine(process).step(self.states[process], input, answers)[0][done][0]

    def _machine(self, process):
        return machine(process, 0 if process else self.history[0])


class Search:
    """States are visited in the order of the fewest faults that reach them."""

    def __init__(self, title, scenario, link):
        self._title, self._world = title, SearchedWorld(scenario, link)
        self._parents, self._parts = {}, {}
        self._path, self._newest = set(), []

    def run(self, faults):
        """The number of states. Raises a Counterexample if one breaks a rule."""
        gc.disable()  # it would walk all the states again and again
        try:
            self._visit(self._world.save(), None)
            for _ in range(faults):
                layer, self._newest = self._newest, []
                for state in layer:
                    self._world.load(state)
                    self._follow(state, self._world.faults())
        finally:
            gc.enable()
        return len(self._parents)

    def _visit(self, state, parent):
        """The world is in `state`."""
        state = tuple(map(self._parts.setdefault, state, state))  # states share most of their parts
        self._parents[state] = parent
        self._newest.append(state)
        if events := self._world.events():
            self._path.add(state)
            self._follow(state, events)
            self._path.remove(state)
        else:
            try:
                self._world.check_final()
            except Violation as violation:
                raise self._counterexample(violation, state) from None

    def _follow(self, state, events):
        for event in events:
            try:
                following = self._after(state, event)
            except Violation as violation:
                raise self._counterexample(violation, state, event) from violation.__cause__
            if following not in self._parents:
                self._visit(following, (state, event))
            elif following in self._path:
                raise self._counterexample("these events can go round for ever", state, event)

    def _after(self, state, event):
        self._world.load(state)
        self._world.do(event)
        return self._world.save()

    def _counterexample(self, violation, state, event=None):
        world = self._world
        edge, lines = (state, event) if event else self._parents[state], []
        while edge:
            state, event = edge
            world.load(state)
            line, before = world.describe(event), list(world.busy)
            with contextlib.suppress(Violation):
                world.do(event)
                for process, paused in enumerate(world.busy):
                    if paused and paused != before[process]:
                        line += f"; {name_of(process)} pauses before {world.next_effect(process)}"
            lines.append(line)
            edge = self._parents[state]
        return Counterexample(self._title, violation, reversed(lines))
