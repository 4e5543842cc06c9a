"""Traffic under a seeded schedule of faults, with every answer checked and every pool audited."""

from kvrelay.testing.chaos.report import Report
from kvrelay.testing.chaos.run import run_chaos
from kvrelay.testing.chaos.schedule import KINDS
from kvrelay.testing.chaos.settings import chaos_cluster

__all__ = ["KINDS", "Report", "chaos_cluster", "run_chaos"]
