"""Stochastic rounding, which lets updates far below bf16's resolution add up."""

import torch
from torch import Tensor


def round_into(target: Tensor, values: Tensor, generator: torch.Generator) -> None:
    """Rounds fp32 `values`, which it overwrites, up or down in proportion to their distance from each."""
    bits = values.view(torch.int32)
    bits.add_(torch.empty_like(bits).random_(0, 1 << 16, generator=generator)).bitwise_and_(-1 << 16)
    target.copy_(values)
