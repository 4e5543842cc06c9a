"""A server's only rank, which shares the scheduler's process and so need not wait for steps.

A step carries an order out only when it begins, and its results are read only after the next has
begun. Here a lease is given its blocks, and a load's end is heard of, a step sooner.
"""

from typing import Any
from weakref import WeakValueDictionary

from kvrelay.integrations.vllm.scheduler.side import SchedulerSide
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.worker.ranks import LeadingRank
from kvrelay.node.orders import Results
from kvrelay.transfer.data.device import event_for

lone_ranks = WeakValueDictionary[int, "LoneRank"]()  # by side port, for their schedulers to find


class LoneRank(LeadingRank):
    def __init__(self, settings: Settings, *more: Any) -> None:
        super().__init__(settings, *more)
        lone_ranks[settings.side_port] = self

    def _step_results(self) -> Results:
        return Results()  # `join` fills them in, just as the scheduler reads them

    def join(self, scheduler: Any, side: SchedulerSide) -> None:
        update = scheduler.update_from_output

        def update_with_latest(step: Any, output: Any) -> Any:
            if told := output.kv_connector_output:
                results = self._poll(may_wait=not step.total_num_scheduled_tokens)
                told.finished_sending, told.finished_recving = results.sent, results.loaded
                told.failed_recving = results.failed
                told.kv_connector_worker_meta.payloads = results.payloads
            by_client = update(step, output)
            if finishes := side.take_finishes():
                # If no step has begun since the one that returned, its kernels are the latest.
                fence = self._fences.get(side.returned) or event_for(self._cache.pool)
                self._thread.submit(finishes, fence)
            return by_client

        scheduler.update_from_output = update_with_latest
