"""A hand-off for an engine that has no event loop: FP8 blocks, together with their scales.

Both ends are in one process here. Run it with `python examples/blocking.py`.
"""

import torch

from kvrelay.transfer import BlockingReceiver, BlockingSender, BlockTable, Pool

PROMPT = {"num_tokens": 32, "digest": b"a hash of the prompt"}


def cache():
    """Two groups of [blocks, layers, K and V, heads, tokens, dim], which differ in dtype."""
    return torch.randn(16, 4, 2, 8, 16, 64).to(torch.float8_e4m3fn), torch.rand(16, 4, 2, 8, 16, 1)


theirs, ours = cache(), cache()
with BlockingSender(Pool(*theirs)) as sender, BlockingReceiver(Pool(*ours)) as receiver:
    lease = sender.offer([BlockTable([7, 2])] * 2, free=lambda: print("sender: freed"), **PROMPT)

    claim = receiver.claim(lease.ticket)
    claim.connected()
    claim.pull([BlockTable([0, 1])] * 2, free=lambda: print("receiver: it failed"), **PROMPT)
    receipt = claim.promise.result()  # or look at `claim.promise.done()` between engine steps
    lease.promise.result()

pairs = zip(theirs, ours, strict=True)
intact = all(torch.equal(sent.float()[[7, 2]], received.float()[:2]) for sent, received in pairs)
print(f"receiver: {receipt.nbytes} bytes over {receipt.transport}, intact: {intact}")
