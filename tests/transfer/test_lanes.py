"""How work takes turns on the lanes to one sending rank."""

import contextlib
import os
import queue
import threading

import pytest
import torch

from kvrelay.transfer.data.lanes import Lanes, Work


class Lane:
    def watch(self, on_progress):
        self.on_progress = on_progress

    def close(self):
        pass


class Bench:
    def __init__(self, most, **options):
        self.moved, self.ended = set(), queue.SimpleQueue()
        self.lanes = Lanes(torch.device("cpu"), self._open, most, report_seconds=0, **options)

    def submit(self, job, step=lambda lane: None, **options):
        callbacks = lambda: self.moved.add(job), lambda error: self.ended.put((job, error))
        self.lanes.submit(Work(job, [step], *callbacks), **options)

    def hold(self, job):
        """Gives the job's lane, which stays busy until the event is set."""
        taken, go_on = queue.SimpleQueue(), threading.Event()
        self.submit(job, lambda lane: (taken.put(lane), go_on.wait(60)))
        return taken.get(timeout=60), go_on

    def _open(self, stop):
        return Lane()


@pytest.fixture
def bench():
    with contextlib.closing((bench := Bench(most=2)).lanes):
        yield bench


def test_progress_counts_for_the_work_that_waits_and_not_for_a_lane_that_is_stuck(bench):
    (busy, busy_ends), (_, stuck_ends) = bench.hold("busy"), bench.hold("stuck")
    bench.submit("waiting")
    busy.on_progress()
    moved = set(bench.moved)
    busy_ends.set()
    stuck_ends.set()
    assert moved == {"busy", "waiting"}


def test_lanes_that_keep_apart_share_out_the_cores_also_after_one_has_failed(monkeypatch):
    shares = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, cores: shares.update({threading.current_thread(): cores})
    )
    with contextlib.closing((bench := Bench(most=2, apart=True)).lanes):
        _, first_ends = bench.hold("first")
        bench.submit("failing", lambda lane: 1 / 0)
        assert bench.ended.get(timeout=60) == ("failing", "division by zero")
        _, second_ends = bench.hold("second")
        first_ends.set()
        second_ends.set()
    first, failed, second = shares.values()
    assert (first | second, failed) == ({0, 1}, second)


def test_a_check_goes_ahead_of_the_reads_that_wait(bench):
    (_, busy_ends), (_, stuck_ends) = bench.hold("busy"), bench.hold("stuck")
    bench.submit("read")
    bench.submit("check", first=True)
    busy_ends.set()
    order = [bench.ended.get(timeout=60)[0] for _ in range(3)]
    stuck_ends.set()
    assert order == ["busy", "check", "read"]
