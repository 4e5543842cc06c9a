"""Takes the place of SGLang's CPU kernels, which are not published. Models then run on torch."""

import torch


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    pieces = slots[: int((ends - starts).sum())].split((ends - starts).tolist())
    for row, start, piece in zip(rows, starts, pieces, strict=True):
        table[row, start : start + len(piece)] = piece


def __getattr__(name):
    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name}")

    if name.endswith("_cpu"):
        return missing
    raise AttributeError(name)


def _unpinned(make):
    return lambda *given, pin_memory=False, **named: make(*given, **named)


# SGLang's LoRA pins memory, which a CPU build of torch cannot.
torch.Tensor.pin_memory = lambda tensor: tensor
for _name in "tensor", "empty", "zeros":
    setattr(torch, _name, _unpinned(getattr(torch, _name)))
