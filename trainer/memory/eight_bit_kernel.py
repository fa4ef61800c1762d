"""The product of two 8-bit matrices, as one operator that the compiler, the tracer and the trial each see whole."""

import torch
from torch import Tensor

_FEWEST_ROWS = 32
"""A GPU's int8 kernels refuse 16 rows or fewer."""


@torch.library.custom_op("fitbooth::eight_bit_linear", mutates_args=())
def eight_bit_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, unscaled: int32 from int8, and bf16 from fp8. Both widths must be multiples of 16.

    The only layout that every card's kernels take has the summed dimension contiguous in both matrices. So backward,
    which passes the weight transposed, copies it for the length of this call. In here, the compiler can neither drop
    that copy nor make it in forward and keep it.
    """
    count, rows, weight = len(rows), rows.contiguous(), weight.contiguous()
    if count < _FEWEST_ROWS:
        rows = torch.nn.functional.pad(rows.view(torch.int8), (0, 0, 0, _FEWEST_ROWS - count)).view(rows.dtype)
    if rows.dtype == torch.int8:
        return torch._int_mm(rows, weight.T)[:count]
    one = rows.new_ones((), dtype=torch.float32)  # several cards lack the kernels that take a scale for each row
    return torch._scaled_mm(rows, weight.T, one, one, out_dtype=torch.bfloat16)[:count]


@eight_bit_linear.register_fake
def _outline(rows: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.int32 if rows.dtype == torch.int8 else torch.bfloat16
    return rows.new_empty((rows.shape[0], weight.shape[0]), dtype=dtype)


EIGHT_BIT_LINEAR = torch.ops.fitbooth.eight_bit_linear.default


def copied_bytes(rows: Tensor, weight: Tensor) -> int:
    """What a call copies to get its layout."""
    return sum(matrix.nbytes for matrix in (rows, weight) if not matrix.is_contiguous())
