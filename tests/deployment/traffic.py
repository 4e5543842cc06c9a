"""Clients that keep asking while a test changes the cluster under them."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvrelay.testing import wait_until


@dataclass
class Traffic:
    answered: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    def wait_for(self, more):
        goal = len(self.answered) + more
        wait_until(lambda: self.failures or len(self.answered) >= goal, "answers", timeout=300)
        assert self.failures == []


@contextmanager
def steady_traffic(ask, clients=3):
    """Each client calls `ask` again as soon as it returns. No call may raise."""
    traffic, done = Traffic(), threading.Event()

    def keep_asking():
        try:
            while not done.is_set():
                traffic.answered.append(ask())
        except Exception as error:
            traffic.failures.append(error)

    threads = [threading.Thread(target=keep_asking) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield traffic
    finally:
        done.set()
        for thread in threads:
            thread.join()
    print(f"{len(traffic.answered)} requests were answered, and {len(traffic.failures)} failed")
    assert traffic.failures == []
