"""The answer to `GET /stats`."""

from msgspec import to_builtins

from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.worker.transceivers import Transceivers
from kvrelay.core.config import Role
from kvrelay.core.stats import WorkerStats


def take_stats(role: Role, state: str, scheduler: Scheduler, sides: Transceivers) -> WorkerStats:
    return WorkerStats(
        role=role,
        epoch=sides.for_handoffs.epoch,
        state=state,
        blocks=to_builtins(scheduler.blocks.counts()),
        stuck_blocks=sides.stuck,
        transfers=to_builtins(sides.stats),
        failed_transfers=sides.failures(),
        links=sides.for_handoffs.links(),
        loan_links=sides.for_loans.links() if sides.for_loans else [],
        tokens=to_builtins(scheduler.tokens),
        sequences={
            "waiting": len(scheduler.waiting),
            "receiving": len(scheduler.receiving),
            "running": len(scheduler.running),
        },
        preemptions=scheduler.preemptions,
    )
