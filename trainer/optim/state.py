"""What each optimizer keeps for a run of weights. The run allocates by this, and preflight counts by it."""

import math

import torch

from trainer.optim.flat_parameters import SMALLEST_8BIT, blocks_in

StateLayout = dict[str, tuple[int, torch.dtype]]
"""The length and type of each flat tensor."""


def state_layout(optimizer: str, shape: tuple[int, ...], count: int) -> StateLayout:
    """For `count` values, of weights that are shaped like `shape`."""
    if optimizer == "prodigy":
        return dict.fromkeys(("p0", "s", "exp_avg", "exp_avg_sq"), (count, torch.float32))
    if optimizer == "adafactor" and len(shape) < 2:
        return {"square": (count, torch.float32)}
    if optimizer == "adafactor":
        return {"rows": (count // shape[-1], torch.float32), "columns": (count // shape[-2], torch.float32)}
    if optimizer == "adamw8bit" and math.prod(shape) >= SMALLEST_8BIT:
        values, scales = (count, torch.uint8), (blocks_in(count), torch.float32)
        return {"mean": values, "mean_scales": scales, "square": values, "square_scales": scales}
    return dict.fromkeys(("mean", "square"), (count, torch.float32))
