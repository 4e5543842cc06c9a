"""Traffic under a seeded schedule of faults, with every answer checked and every pool audited."""

from kvrelay.testing.chaos.run import run_chaos

__all__ = ["run_chaos"]
