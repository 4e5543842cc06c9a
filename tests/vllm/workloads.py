"""Seeded traffic, and what operators do meanwhile. Each answer is kept, with what could give it."""

import contextlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException

from kvrelay.testing.client import Reply
from tests.vllm.updates import load_adapter, unload_adapter, update

ADAPTER = "tuned"
SCORES = {"logprobs": 5, "return_tokens_as_token_ids": True, "timeout": 600}


@dataclass(frozen=True)
class World:
    """What the servers have, each as an index into the test's folders."""

    weights: int = 0
    adapter: int | None = None


@dataclass
class Answer:
    shape: str  # of the traffic that it was part of
    during: str
    prompt: list[int]
    fields: dict
    reply: Reply
    worlds: set[World]  # any one of them may have answered
    may_abort: bool


class Workload:
    def __init__(self, cluster, seed, weights, adapters, scale=1):
        """`scale` lengthens the prompts, for a device on which short ones would never overlap."""
        self.answers, self.drawn = [], Counter()
        self._cluster, self._rng, self._scale = cluster, random.Random(seed), scale
        self._weights, self._adapters = weights, adapters
        self._world, self._worlds = World(), set()
        self._during, self._may_abort = "", False
        self._history = []  # prompts, each with the fields that decide its KV

    def run(self, requests):
        """In rounds. Each change and each shape comes once before any comes again."""
        changes = self._shuffled(self._swap_adapter, self._roll_out, self._reset, self._nothing)
        shapes = self._shuffled(self._crowd, self._conversation, self._burst, self._leavers)
        styles = self._shuffled("generation_first", "auto")  # the second takes either order
        with ThreadPoolExecutor(64) as self._threads:
            self._begin_round("_swap_adapter")
            self._swap_adapter(self._fork())
            while len(self.answers) < requests:
                self._cluster.use_style(style := next(styles))
                self.drawn[style] += 1
                for change in next(changes), next(changes):
                    self._begin_round(change.__name__)
                    self._together(change, next(shapes), next(shapes))
                    self._begin_round("_nothing")
                    self._crowd(self._fork())
                    self._revisit(self._fork())

    def _begin_round(self, change):
        self._during, self._worlds, self._may_abort = change, {self._world}, False
        self.drawn[change] += 1

    def _become(self, world):
        self._worlds.add(world)
        self._world = world

    # What operators do.

    def _nothing(self, rng):
        pass

    def _roll_out(self, rng):
        """Each server in turn, with requests between the turns."""
        self._become(World(1 - self._world.weights, self._world.adapter))
        pause = rng.choice(["mode=wait", "mode=abort"])
        self._may_abort = pause == "mode=abort"
        for server in rng.sample(self._cluster.workers, len(self._cluster.workers)):
            update(server, self._weights[self._world.weights], pause)
            if rng.random() < 0.5:
                version = {"new_version": f"v{self._world.weights}"}
                server.post("/update_weight_version", version).ok()
            time.sleep(rng.choice([0, 0.6]))  # the coordinator may or may not have heard of it
            self._revisit(rng, 3)

    def _swap_adapter(self, rng):
        """For a while no server has it, and then some have the next."""
        weights, old = self._world.weights, self._world.adapter
        for server in self._cluster.workers if old is not None else ():
            self._worlds.add(World(weights, None))
            unload_adapter(server, ADAPTER)
        self._ask("unloaded adapter", self._fresh(rng, 40), {"model": ADAPTER})
        self._become(World(weights, 0 if old is None else 1 - old))
        for server in rng.sample(self._cluster.workers, len(self._cluster.workers)):
            load_adapter(server, ADAPTER, self._adapters[self._world.adapter])
            self._ask("new adapter", self._fresh(rng, 70), {"model": ADAPTER})

    def _reset(self, rng):
        for server in self._cluster.workers:
            time.sleep(rng.random() / 4)
            preempts = rng.choice(["true", "false"])
            server.post(f"/reset_prefix_cache?reset_running_requests={preempts}")  # may be refused

    # What clients do.

    def _crowd(self, rng):
        """A cold prefix, in requests that queue up behind a long one and so share a step."""
        prefix, fields = self._fresh(rng, rng.randint(250, 450)), self._identity(rng)
        blocker = self._threads.submit(self._ask, "crowd", self._fresh(rng, 700), {})
        time.sleep(0.015)
        prompts = [prefix + self._fresh(rng, rng.randint(1, 12)) for _ in range(rng.randint(3, 6))]
        self._ask_all("crowd", [(prompt, fields) for prompt in prompts])
        blocker.result()

    def _conversation(self, rng):
        prompt, fields = [], self._identity(rng)
        for _ in range(rng.randint(2, 4)):
            prompt = prompt + self._fresh(rng, rng.randint(20, 120))
            answer = {"max_tokens": rng.choice([8, 40]), "stream": rng.random() < 0.5}
            reply = self._ask("conversation", prompt, fields | answer)
            prompt = prompt + ([] if reply.error else reply.tokens)

    def _burst(self, rng):
        """Together they outgrow a decoder's pool as they go, so that it preempts some."""
        asks = []
        for _ in range(rng.randint(6, 16)):
            length = rng.choice([1, 31, 32, 33, *[rng.randint(200, 500)] * 6])
            answer = {"max_tokens": rng.choice([1, 8, 70]), "stream": rng.random() < 0.5}
            asks.append((self._fresh(rng, length), self._identity(rng) | answer))
        self._ask_all("burst", asks)

    def _leavers(self, rng):
        """Clients leave at any stage, and others then ask for the same."""
        asks = [(self._fresh(rng, rng.randint(60, 400)), self._identity(rng)) for _ in range(3)]
        for prompt, fields in asks:
            call = self._cluster.coordinator.send(prompt, stream=True, max_tokens=50, **fields)
            time.sleep(rng.random() ** 2 / 4)
            call.disconnect()
            with contextlib.suppress(OSError, HTTPException):
                call.close()
        self._ask_all("after a disconnect", asks)

    def _revisit(self, rng, count=5):
        """Recent prompts, which some server may have cached, or lend."""
        recent = self._history[-12:]
        self._ask_all("revisit", rng.sample(recent, min(count, len(recent))))

    def _identity(self, rng):
        fields = {"model": ADAPTER} if rng.random() < 0.3 else {}
        return fields | ({"cache_salt": rng.choice("ab")} if rng.random() < 0.3 else {})

    def _fresh(self, rng, length):
        return rng.choices(range(32, 127), k=length * self._scale if length > 33 else length)

    def _ask(self, shape, prompt, fields):
        reply = self._cluster.complete(prompt, **SCORES | fields)
        may_abort = self._may_abort and fields.get("stream", False)
        answer = Answer(shape, self._during, prompt, fields, reply, self._worlds, may_abort)
        self.answers.append(answer)
        self._history.append(
            (prompt, {k: fields[k] for k in ("model", "cache_salt") if k in fields})
        )
        return reply

    def _ask_all(self, shape, asks):
        list(self._threads.map(lambda ask: self._ask(shape, *ask), asks))

    def _together(self, *jobs):
        for running in [self._threads.submit(job, self._fork()) for job in jobs]:
            running.result()

    def _fork(self):
        return random.Random(self._rng.random())

    def _shuffled(self, *choices):
        while True:
            yield from self._rng.sample(choices, len(choices))
