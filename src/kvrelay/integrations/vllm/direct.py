"""Joins the scheduler to a lone rank in its own process, past vLLM's steps.

A step carries an order out only when it begins, and its results are read only after the next has
begun. Here a lease is given its blocks, and a load's end is heard of, a step sooner.
"""

from typing import Any
from weakref import WeakValueDictionary

from kvrelay.integrations.vllm.scheduler.side import SchedulerSide
from kvrelay.integrations.vllm.worker.ranks import LeadingRank

lone_ranks = WeakValueDictionary[int, LeadingRank]()  # by side port


def join_directly(scheduler: Any, side: SchedulerSide, rank: LeadingRank) -> None:
    update = scheduler.update_from_output

    def update_directly(step: Any, output: Any) -> Any:
        if told := output.kv_connector_output:
            results = rank.poll(may_wait=not step.total_num_scheduled_tokens)
            told.finished_sending, told.finished_recving = results.sent, results.loaded
            told.failed_recving = results.failed
            side.payloads |= results.payloads
        by_client = update(step, output)
        if finishes := side.take_finishes():
            rank.finish_now(finishes, side.returned)
        return by_client

    scheduler.update_from_output, rank.reports_in_steps = update_directly, False
