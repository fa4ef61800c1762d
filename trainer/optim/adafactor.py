"""Adafactor at a given rate and without momentum, as transformers' is with `relative_step` and `scale_parameter` off.

It goes through a gradient piece by piece, so that it makes no fp32 copy of a large one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from trainer.optim.flat_parameters import FlatParameter
from trainer.optim.rule import Change, Update
from trainer.optim.state import matrix_shape

_EPSILON = 1e-30
_DECAY_POWER = -0.8
_LARGEST_UPDATE = 1.0
"""A tensor's update is scaled down to this root mean square, times the rate."""


@dataclass(frozen=True)
class _Piece:
    """Whole matrices, or some rows of one."""

    matrices: slice
    rows: slice
    span: slice


class Adafactor:
    """A flat's members all have one shape, so they are updated as one batch of matrices."""

    def __init__(self, chunk_values: int) -> None:
        self._chunk_values = chunk_values

    def changes(self, flat: FlatParameter, gradient: Tensor, update: Update) -> Iterator[tuple[slice, Change]]:
        height, width = matrix_shape(tuple(flat.first.shape))
        gradient = gradient.view(-1, height, width)
        rows, columns = flat.state["rows"].view(-1, height, 1), flat.state["columns"].view(-1, 1, width)
        pieces = list(self._pieces(len(gradient), height, width))

        new_share = update.count**_DECAY_POWER
        for moment in (rows, columns):
            moment.mul_(1 - new_share).add_(new_share * _EPSILON)
        weight = new_share * update.gradient_factor**2
        for piece in pieces:
            squares = gradient[piece.matrices, piece.rows].to(torch.float32, copy=True).square_()
            rows[piece.matrices, piece.rows].add_(squares.sum(2, keepdim=True), alpha=weight / width)
            columns[piece.matrices].add_(squares.sum(1, keepdim=True), alpha=weight / height)
            del squares

        # The direction is by_row * gradient * by_column.
        by_row = (rows / rows.mean(1, keepdim=True)).rsqrt_().mul_(update.gradient_factor)
        by_column = columns.rsqrt()
        row_norms = torch.empty_like(by_row)
        for piece in pieces:
            scaled = gradient[piece.matrices, piece.rows] * by_column[piece.matrices]
            row_norms[piece.matrices, piece.rows] = vector_norm(scaled, dim=2, keepdim=True)
            del scaled
        members = len(flat.members)
        size = vector_norm(row_norms.mul_(by_row).view(members, -1), dim=1, keepdim=True) / flat.first.numel() ** 0.5
        by_row.view(members, -1).div_(size.div_(_LARGEST_UPDATE).clamp_(min=1))

        def change(piece: _Piece, values: Tensor) -> None:
            scaled = gradient[piece.matrices, piece.rows] * by_column[piece.matrices]
            if update.weight_decay:
                values.mul_(1 - update.rate * update.weight_decay)
            values.view_as(scaled).addcmul_(scaled, by_row[piece.matrices, piece.rows], value=-update.rate)

        return ((piece.span, partial(change, piece)) for piece in pieces)

    def _pieces(self, count: int, height: int, width: int) -> Iterator[_Piece]:
        matrices_at_once = max(1, self._chunk_values // (height * width))
        rows_at_once = max(1, self._chunk_values // width)
        for first in range(0, count, matrices_at_once):
            last = min(first + matrices_at_once, count) - 1
            for top in range(0, height, rows_at_once):
                bottom = min(top + rows_at_once, height)
                span = slice((first * height + top) * width, (last * height + bottom) * width)
                yield _Piece(slice(first, last + 1), slice(top, bottom), span)
