"""What the connector in vLLM's scheduler tells the connectors in its workers."""

from dataclasses import dataclass
from typing import Any

from kvrelay.node.engine import Activity, EngineCounts
from kvrelay.node.orders import Order
from kvrelay.node.steps import TimedStep

NULL_BLOCK = 0  # stands for one that vLLM has dropped, such as before a window


@dataclass
class StepNews:
    number: int
    returned: int  # the latest step that every rank has answered. The orders rest on no later one
    orders: list[Order]
    activity: Activity
    counts: EngineCounts
    is_empty: bool  # no token is computed in it
    # Since the step before.
    timed: list[TimedStep]
    cache_was_reset: bool
    cache_events: list[Any]  # vLLM's own
