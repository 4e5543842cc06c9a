"""On a worker's PYTHONPATH, this makes each step wait as it would for a slow GPU.

A step takes as long as reading the weights or computing its tokens, whichever is longer, and then
reads its contexts. That is not the form that `kvrelay plan` fits, just as a real GPU's is not.
"""

import sys
import time

if {"ctx", "gen"} & set(sys.orig_argv):
    from kvrelay.builtin.model.runner import Runner

    unpaced = Runner.run

    def run(self, batch):
        start, tokens = time.monotonic(), sum(len(row.tokens) for row in batch.rows)
        seconds = max(0.04, 0.002 * tokens) + 5e-6 * sum(row.position for row in batch.rows)
        sampled = unpaced(self, batch)
        time.sleep(max(0, start + seconds - time.monotonic()))
        return sampled

    Runner.run = run
