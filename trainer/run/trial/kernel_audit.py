"""Checking each 8-bit product of a pass as it is made.

Rounding to 8 bits moves a pass's gradients by more than a faulty kernel might. A single product has no such excuse.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.memory.eight_bit_kernel import EIGHT_BIT_LINEAR

_SAMPLED = 64
_MOST_ERROR = {torch.int8: 1e-3, torch.float8_e4m3fn: 1e-2}
"""int8 sums are exact. fp8 sums lose low bits on some cards, and come back in bf16."""


class KernelAudit(TorchDispatchMode):
    """An even grid of each result is computed again in fp32."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[tuple[Tensor, float]] = []

    @property
    def problem(self) -> str | None:
        for error, most in self._errors:
            if not float(error) <= most:
                return f"a product was off by {float(error):.1%}"
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is EIGHT_BIT_LINEAR:
            rows, weight = args
            some_rows, some_columns = _evenly(len(rows)), _evenly(len(weight))
            expected = rows[some_rows].float() @ weight[some_columns].float().T
            error = (result[some_rows, some_columns].float() - expected).norm() / expected.norm().clamp_min(1)
            self._errors.append((error, _MOST_ERROR[rows.dtype]))
        return result


def _evenly(count: int) -> slice:
    """It ends on the last, where a kernel's partial tile is, and its odd stride visits every place in a tile."""
    stride = count // _SAMPLED | 1
    return slice((count - 1) % stride, None, stride)
