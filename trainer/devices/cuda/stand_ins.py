"""Where the trace cannot be the same code as the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


@contextmanager
def cuda_stand_ins() -> Iterator[None]:
    with patch.object(torch.nn.functional, "rms_norm", _fused_rms_norm):
        yield


def _fused_rms_norm(input: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return _FusedRmsNorm.apply(input, weight)


class _FusedRmsNorm(torch.autograd.Function):
    """CUDA has one kernel that saves its input and a number per row. The CPU spells it out, through fp32 copies."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight, input.new_empty(input.shape[:-1], dtype=torch.float32))
        return input.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        input, weight, _ = ctx.saved_tensors
        return gradient * input, torch.empty_like(weight) if ctx.needs_input_grad[1] else None
