"""Checksums of a model's weights, which are the same on every device."""

import torch


def page_sums(weight: torch.Tensor) -> bytes:
    """The words' sums along each 4 KiB, and across them all.

    So every bit counts, and its place too, at the speed of the device's memory.
    """
    data = weight.contiguous().flatten().view(torch.uint8)
    whole = len(data) - len(data) % 4096
    if data.storage_offset() % 8:
        data = data.clone()
    words = data[:whole].view(torch.int64).view(-1, 512)
    sums = torch.cat([words.sum(1), words.sum(0)])
    return sums.cpu().numpy().tobytes() + data[whole:].cpu().numpy().tobytes()
