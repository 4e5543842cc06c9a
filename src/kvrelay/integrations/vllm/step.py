"""What the connector in vLLM's scheduler tells the connectors in its workers."""

from dataclasses import dataclass
from typing import Any

from kvrelay.node.engine import Activity, EngineCounts
from kvrelay.node.orders import Order

NULL_BLOCK = 0  # stands for one that vLLM has dropped, such as before a window


@dataclass
class StepNews:
    number: int
    returned: int  # the latest step that every rank has answered. The orders rest on no later one
    orders: list[Order]
    activity: Activity
    counts: EngineCounts
    is_empty: bool  # no token is computed in it
    # Both since the step before.
    cache_was_reset: bool
    cache_events: list[Any]  # vLLM's own
