"""Finds the tokens by which a request is routed."""

import logging
from time import monotonic

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.proxy.dialect import Dialect, RoutedByLoad
from kvrelay.coordinator.proxy.request import CHAT, ClientRequest
from kvrelay.core.errors import BadRequest, KVRelayError, TooLarge

log = logging.getLogger(__name__)

_PROBLEM_SECONDS = 60  # for which one request's trouble shows in /cluster_info
_STEPS_TO_TOKENIZE = 2  # asking takes about one, and a cache has seldom all of a prompt


class RoutingTokens:
    def __init__(self, dialect: Dialect, fleet: Fleet) -> None:
        self._dialect = dialect
        self._fleet = fleet
        self._asked = 0
        self._only_ctxs_caches_count = dialect.config.routed_by_cache == {"ctx"}
        self._problem = ""
        self._problem_until = 0.0

    @property
    def problem(self) -> str | None:
        """Why some prompts cannot be routed by cache, though the workers' indexes are sound."""
        return self._problem if monotonic() < self._problem_until else None

    def report(self, problem: str) -> None:
        self._problem, self._problem_until = problem, monotonic() + _PROBLEM_SECONDS

    async def find(self, request: ClientRequest) -> ClientRequest:
        """It stays without tokens if no worker gives them."""
        pairing = self._fleet.pairing(request.model)
        self._fleet.queue_for(request.model).refuse_if_full(request.standing)
        if self._is_too_short_to_matter(request, pairing):
            return request
        if tokenized := await self._dialect.tokenize_on_gen(request, pairing.paired["gen"]):
            return tokenized
        workers = pairing.paired["ctx"] or pairing.gens
        first = self._asked = self._asked + 1
        for turn in range(min(len(workers), self._dialect.config.max_retries + 1)):
            worker = workers[(first + turn) % len(workers)]
            async with worker.tokenizing_turns:
                # During the wait, the queue may have filled or the worker been lost.
                self._fleet.queue_for(request.model).refuse_if_full(request.standing)
                if worker.state == "down":
                    continue
                try:
                    return await self._dialect.tokenize(request, worker)
                except (BadRequest, TooLarge):
                    raise
                except RoutedByLoad as reason:
                    self.report(str(reason))
                    break
                except KVRelayError as error:
                    log.warning("%s did not tokenize the prompt: %s", worker.client.name, error)
        return request

    def _is_too_short_to_matter(self, request: ClientRequest, pairing: Pairing) -> bool:
        """Whether no cache could save this prompt what asking would cost.

        Flexible roles go by that alone. Fixed ones do if they have one ctx, and know its costs.
        """
        config, workers = self._dialect.config, pairing.gens
        if config.roles == "fixed":
            workers = pairing.paired["ctx"]
            if workers[1:] or not all(ctx.status.work.costs for ctx in workers):
                return False
            if not self._only_ctxs_caches_count:
                return False
        if config.always_pulls or not workers:
            return False
        if request.has("n") or not (request.path == CHAT or request.get("prompt", str)):
            return False  # choices must share their tokens, and ids cost nothing to learn
        costs = workers[0].workload.costs
        return costs.prefill(0, request.likely_tokens) < _STEPS_TO_TOKENIZE * costs.step
