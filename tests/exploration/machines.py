"""A process as a table from state and input to effects, which the real code fills in on demand.

A process has far fewer states than the world has. So the real code runs once for each pair of a
state and an input, and the search moves among numbers. State machines cannot be copied, so a state
is rebuilt by replaying the inputs that first led to it.
"""

import itertools
from enum import Enum
from functools import partial
from types import FunctionType, MethodType

import msgspec
import numpy as np

# Effects whose answers a process needs before it can go on.
QUESTIONS = {"holds"}
# Attributes that are constant, or that decide nothing: clock readings, statistics and error texts.
_IGNORED = {
    *("emit", "clock", "_clock", "_config", "_hello", "stats", "_failures", "_taken"),
    *("_due", "born", "started", "seconds", "hidden_seconds", "delay", "callback"),
}


class _Unanswered(BaseException):
    pass


class Machine:
    """State 0 is the start. `make(emit)` builds the process."""

    def __init__(self, make):
        self._make, self._steps, self._numbers = make, {}, {}
        self._histories, self.timers = [], []
        self._number(self._make(self._emit), ())

    def __len__(self):
        return len(self._histories)

    def step(self, state, input, answers):
        """The effects, and the next state. That is None if the last effect needs an answer."""
        key = state, input, answers
        if not (found := self._steps.get(key)):
            found = self._steps[key] = self._run(*key)
        return found

    def _run(self, state, input, answers):
        (at, process), self._at_hand = self._at_hand, (None, None)
        if at != state:
            process = self._make(self._emit)
            for earlier in self._histories[state]:
                self._feed(process, *earlier)
        try:
            self._feed(process, input, answers)
        except _Unanswered:
            return self._effects, None
        return self._effects, self._number(process, (*self._histories[state], (input, answers)))

    def _feed(self, process, input, answers):
        self._effects, self._answers = [], list(answers)
        process.take(*input)

    def _emit(self, *effect):
        self._effects.append(effect)
        if effect[0] not in QUESTIONS:
            return None
        if not self._answers:
            raise _Unanswered
        return self._answers.pop(0)

    def _number(self, process, history):
        number = self._numbers.setdefault(fingerprint(process), len(self))
        if number == len(self):
            self._histories.append(history)
            self.timers.append(sorted(process.timers()))
        self._at_hand = number, process
        return number


def fingerprint(root):
    """Every attribute that can be reached from `root`, so that a new one counts by itself."""
    seen = {}

    def walk(value):
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, list | tuple):
            return [walk(item) for item in value]
        if kind is dict:
            return [(walk(key), walk(item)) for key, item in value.items()]
        if kind is partial:
            return walk((value.func, value.args))
        if isinstance(value, _LEAVES):
            return next(show for base, show in _SHOW.items() if isinstance(value, base))(value)
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
        fields = sorted(vars(value).items())
        return {name: walk(_essence(name, item)) for name, item in fields if name not in _IGNORED}

    return msgspec.msgpack.encode(walk(root))


def _essence(name, value):
    if name == "_endings":  # only whether it was a timeout reaches the receiver
        return sorted((key, kind.__name__ == "TransferTimeout") for key, (kind, _) in value.items())
    return sorted(value.items()) if name in ("transfers", "fences") else value


_PLAIN = {int, bool, float, str, bytes, type(None)}
_SHOW = {
    Enum: lambda member: member.name,
    msgspec.Struct: lambda struct: struct,
    FunctionType: lambda function: function.__name__,
    MethodType: lambda method: method.__name__,
    np.ndarray: np.ndarray.tobytes,
    itertools.count: repr,
    set: sorted,
    Exception: lambda error: type(error).__name__,
}
_LEAVES = tuple(_SHOW)
