"""The connector in vLLM's scheduler: it turns the life of a request into orders."""

from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any

from kvrelay.core.events import Load
from kvrelay.core.transfer_params import TransferParams
from kvrelay.integrations.vllm.scheduler import given
from kvrelay.integrations.vllm.scheduler.clock import StepClock, row_of
from kvrelay.integrations.vllm.scheduler.loads import Loads
from kvrelay.integrations.vllm.scheduler.offers import Offers
from kvrelay.integrations.vllm.scheduler.prompts import (
    VllmRequest,
    prompt_left,
    stop_before_last_token,
)
from kvrelay.integrations.vllm.scheduler.siblings import is_later_prompt
from kvrelay.integrations.vllm.scheduler.states import OPEN, Phase, Requests, Tracked
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.step import StepNews
from kvrelay.node.engine import Activity, EngineCounts
from kvrelay.node.orders import Abandon, Blocks, Finish, Order
from kvrelay.node.steps import StepShape

_COMPLETED = ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")


class SchedulerSide:
    """An exception here ends the engine, so no request causes one."""

    def __init__(self, settings: Settings, is_paused: Callable[[], bool]) -> None:
        self.returned = 0  # the latest step that every rank has answered
        self._settings, self._is_paused = settings, is_paused
        self._requests = Requests()
        self.offers = Offers(settings, self._requests)
        self._loads = Loads(settings, self._requests)
        self._to_give: list[Tracked] = []
        self._steps = 0
        self._clock = StepClock()
        self._tokens = {"prefilled": 0, "generated": 0}
        # What the next step has to tell.
        self._cache_events: list[Any] = []
        self._cache_was_reset = False
        self._reported: tuple[Activity, EngineCounts] | None = None

    def bind(self, kv_cache_manager: Any) -> None:
        self.offers.kv_cache_manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool

    # A request's life, in the order in which vLLM calls.

    def arrive(self, request: VllmRequest) -> None:
        tracked, can = self._requests.add(request), self._settings
        params = tracked.params
        can_lease = request.prompt_embeds is None and not is_later_prompt(tracked.key)
        if params.get("lend_prefix") and can.lends:
            self.offers.quote(tracked)
        elif params.get("do_remote_prefill") and "gen" in can.roles:
            self._loads.arrive(tracked)
        elif params.get("do_remote_decode") and "ctx" in can.roles and can_lease:
            self._arrive_to_prefill(tracked)
        elif "gen" in can.roles:  # it is only to fill the cache, so it may fail with its pull
            self._borrow(tracked)
        if not tracked.to_lend:
            self._give(tracked, given.answer_so_far(params, request, can))

    def _arrive_to_prefill(self, tracked: Tracked) -> None:
        tracked.to_lend = tracked.digest
        if self._settings.stops_short:
            stop_before_last_token(tracked.request)
        if self._settings.borrows:
            self._borrow(tracked)

    def _borrow(self, tracked: Tracked) -> None:
        loan = tracked.params.get("loan")
        if loan and loan.num_tokens < tracked.request.num_prompt_tokens:
            tracked.loan = loan
            self._loads.expect(tracked, loan.ticket)

    def tokens_to_load(self, request: VllmRequest, cached: int) -> int | None:
        """None if vLLM is to ask again later."""
        tracked = self._requests.by_key[request.request_id]
        if tracked.given:
            return None
        if tracked.phase is Phase.QUOTED:
            return None if monotonic() < tracked.deadline else 0
        tracked.cached_tokens = cached
        return self._loads.tokens_to_load(tracked)

    def allocated(self, request: VllmRequest, blocks: Any, to_load: int) -> None:
        """vLLM calls it again after a load and after a preemption."""
        tracked = self._requests.by_key[request.request_id]
        match tracked.phase:
            case Phase.EXPECTED if to_load:
                self._loads.fetch(tracked, blocks.get_block_ids(), to_load)
            case Phase.EXPECTED | Phase.QUOTED:
                # It has the tokens, or its reasons to compute them, such as prompt_logprobs.
                self._requests.abandon(tracked)
            case Phase.FOLLOWING:
                self._requests.move(tracked, Phase.LOCAL)
        if tracked.phase is Phase.LOCAL and tracked.to_lend and not tracked.reply:
            self.offers.offer_prefill(tracked, tracked.to_lend)

    def finished(self, request: VllmRequest, blocks: Blocks) -> tuple[bool, TransferParams | None]:
        """Whether vLLM is to keep the blocks, and the reply's `kv_transfer_params`."""
        self._tokens["generated"] += request.num_output_tokens
        if not (tracked := self._requests.by_key.get(request.request_id)):
            return False, None
        is_complete = request.status.name in _COMPLETED
        match tracked.phase:
            case Phase.OFFERED | Phase.STREAMING if is_complete:
                payload = given.first_token_payload(request, self._settings)
                self.offers.finish(tracked, blocks, payload)
            case Phase.QUOTED:
                self.offers.keep_prefix(tracked, self._steps)
            case Phase.LOADING:  # vLLM itself keeps the blocks of a load
                self._requests.orders.append(Abandon(tracked.key))
                self._requests.move(tracked, Phase.DRAINING, tracked.held)
            case Phase.EXPECTED | Phase.OFFERED | Phase.STREAMING:
                self._requests.abandon(tracked)
        if tracked.phase in OPEN:
            self._requests.move(tracked, Phase.GONE)
        keeps_blocks = tracked.phase in (Phase.UNWRITTEN, Phase.LENT)
        if tracked.confirmation and request.status.name != "FINISHED_ABORTED":
            return keeps_blocks, tracked.confirmation
        return keeps_blocks, tracked.reply if is_complete else None

    def settled(self, keys: Iterable[str], payloads: Mapping[str, bytes]) -> None:
        """Their transfers have ended. Some may be another connector's."""
        for tracked in filter(None, map(self._requests.by_key.get, keys)):
            if tracked.phase is Phase.LOADING:
                payload = payloads.get(tracked.key, b"")
                self._requests.move(tracked, Phase.LOCAL)
                self._give(tracked, given.first_token_in(payload, tracked.request, self._settings))
            elif tracked.phase in (Phase.DRAINING, Phase.LENT):
                self._requests.move(tracked, Phase.GONE)
                if tracked.hit:
                    self.offers.free_prefix(tracked)

    def _give(self, tracked: Tracked, tokens: list[int]) -> None:
        if tokens:
            tracked.given = tokens
            self._to_give.append(tracked)

    # Steps.

    def to_give(self) -> list[Tracked]:
        """The requests that wait for their `given` tokens. Whoever gives them empties that."""
        self._to_give = [each for each in self._to_give if each.given and each.phase in OPEN]
        return self._to_give

    def take_finishes(self) -> list[Order]:
        """Unless an earlier order must go first."""
        orders = self._requests.orders
        if not all(isinstance(order, Finish) for order in orders):
            return []
        self._requests.orders = []
        return orders

    def note_cache_events(self, events: list[Any]) -> None:
        self._cache_events += events

    def note_reset(self) -> None:
        """vLLM has tried to empty its pool, and has every connector empty its own cache."""
        self._cache_was_reset |= self._counts().cache_is_empty

    def note_returned(self, step: int) -> None:
        self.returned = step
        self._clock.end(step)

    @property
    def needs_step(self) -> bool:
        """Only a step carries orders and news out, and the end of a transfer back."""
        holding = self._requests.count(Phase.LOADING, Phase.DRAINING, Phase.UNWRITTEN, Phase.LENT)
        has_work = holding or self._requests.orders or self._cache_events
        return (
            bool(has_work)
            or self._cache_was_reset
            or (self._activity(), self._counts()) != self._reported
        )

    @property
    def is_in_a_hurry(self) -> bool:
        """Whether the next step carries an order out, or waits for a load and so needs no pause."""
        return bool(self._requests.orders or self._requests.count(Phase.LOADING))

    def step(self, scheduled: Mapping[str, int], preempted: Iterable[str] = ()) -> StepNews:
        self._steps += 1
        rows = []
        for key, count in scheduled.items():
            if tracked := self._requests.by_key.get(key):
                tracked.awaited_step = tracked.awaited_step or self._steps
                self._tokens["prefilled"] += min(count, prompt_left(tracked.request))
                rows.append(row_of(tracked.request, count))
        self._clock.begin(self._steps, StepShape.of(rows))
        for tracked in self._requests.those(Phase.STREAMING):
            if tracked.key in preempted:
                self.offers.withdraw(tracked)
            else:
                self.offers.advance(tracked, self.returned)
        for tracked in self._requests.those(Phase.UNWRITTEN):
            if tracked.awaited_step <= self.returned:
                self.offers.finish(tracked, tracked.held)
        for tracked in self._loads.hopeless(self._is_paused(), is_idle=not scheduled):
            self._requests.abandon(tracked)
        self._reported = activity, counts = self._activity(), self._counts()
        news = StepNews(
            self._steps,
            self.returned,
            self._requests.orders,
            activity,
            counts,
            is_empty=not scheduled,
            timed=self._clock.take(),
            cache_was_reset=self._cache_was_reset,
            cache_events=self._cache_events,
        )
        self._requests.orders, self._cache_events, self._cache_was_reset = [], [], False
        return news

    def _counts(self) -> EngineCounts:
        total = self._pool.num_gpu_blocks - 1  # less the null block
        unused, held = self._pool.get_num_free_blocks(), self._requests.num_held_blocks
        # vLLM does not count the unused blocks that have a hash. When it is idle, all that do are.
        cached = min(unused, len(self._pool.cached_block_hash_to_block))
        blocks = {"free": unused - cached, "cached": cached, "active": total - unused - held}
        tokens = self._tokens | {"pulled": self.offers.pulled_tokens}
        return EngineCounts({"total": total, **blocks, "held": held}, tokens)

    def _activity(self) -> Activity:
        tokens = [self._load_of(tracked) for tracked in self._requests.those(*OPEN)]
        per_block = self._settings.tokens_per_free_block
        return Activity(
            load=Load(len(tokens), sum(tokens)),
            waiting=self._requests.count(Phase.EXPECTED),
            pool_tokens=int((self._pool.num_gpu_blocks - 1) * per_block),
            free_tokens=int(self._pool.get_num_free_blocks() * per_block),
            open_requests=len(tokens),
            is_paused=self._is_paused(),
        )

    def _load_of(self, tracked: Tracked) -> int:
        prefills = tracked.to_lend or "gen" not in self._settings.roles
        return prompt_left(tracked.request) if prefills else int(tracked.request.num_tokens)
