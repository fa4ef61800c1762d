"""A frozen linear layer, in whatever form its weight is kept."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.memory import replay
from trainer.memory.quantisation import expand
from trainer.weights import times_scales


class FrozenLinear(nn.Linear):
    """Besides `forward`, it offers its two products outside autograd, for an adapter to fuse with its own."""

    form = "plain"
    """Any other form keeps the weight in `packed`, where no library's check of `weight.dtype` finds it."""
    is_tail = False
    packed: Tensor
    scales: Tensor
    """In the form "scaled", one for each row of the fp8 values in `packed`."""

    @property
    def output_is_unused(self) -> bool:
        return self.is_tail and replay.tails_are_unused()

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        if self.form == "plain":
            return self.weight
        if self.form == "scaled":
            return times_scales(self.packed, self.scales).to(dtype)
        return expand(self.packed, self.form, (self.out_features, self.in_features), dtype)

    def product(self, rows: Tensor) -> Tensor:
        if self.output_is_unused:
            return rows.new_zeros(len(rows), self.out_features)
        return nn.functional.linear(rows, self.dense_weight(rows.dtype), self.bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return gradient @ self.dense_weight(gradient.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.form != "plain":
            return _expanding(self, input)
        if self.output_is_unused:
            return _OnlyBackward.apply(input, self.weight)
        return nn.functional.linear(input, self.weight, self.bias)


@torch._disable_dynamo  # the compiler would be free to save the expanded weight
def _expanding(layer: FrozenLinear, input: Tensor) -> Tensor:
    return _Expanding.apply(input.reshape(-1, layer.in_features), layer).view(*input.shape[:-1], layer.out_features)


class _Expanding(torch.autograd.Function):
    """Expands the weight again in backward, rather than saving it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.product(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient), None


class _OnlyBackward(torch.autograd.Function):
    """A linear layer whose output nothing reads, in a form that the compiler can trace."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return input.new_zeros(*input.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.saved_tensors[0], None
