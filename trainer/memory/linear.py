"""A frozen linear layer, in whatever form its weight is kept, with an optional low-rank update."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.memory import replay
from trainer.memory.quantisation import expand


class FrozenLinear(nn.Linear):
    form = "plain"
    """Any other form keeps the weight in `packed`, where no library's check of `weight.dtype` finds it."""
    is_tail = False
    packed: Tensor

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        if self.form == "plain":
            return self.weight
        return expand(self.packed, self.form, (self.out_features, self.in_features), dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.form == "plain" and not self.is_tail:
            return nn.functional.linear(input, self.weight, self.bias)
        return self.updated(input, None, None, 0.0)

    def updated(self, input: Tensor, down: Tensor | None, up: Tensor | None, scale: float) -> Tensor:
        """The layer's output with `scale * up @ down` added to its weight."""
        if torch.compiler.is_compiling() and self.form != "plain":
            # The compiler would be free to save the expanded weight.
            return _uncompiled(self, input, down, up, scale)
        if torch.compiler.is_compiling():
            if self.is_tail and replay.tails_are_unused():
                output = _OnlyBackward.apply(input, self.weight)
            else:
                output = nn.functional.linear(input, self.weight, self.bias)
            if down is None or up is None:
                return output
            return output + (input @ down.to(input.dtype).T) @ (up * scale).to(input.dtype).T
        rows = input.reshape(-1, self.in_features)
        return _Product.apply(rows, down, up, self, scale).view(*input.shape[:-1], self.out_features)


_uncompiled = torch._disable_dynamo(FrozenLinear.updated)


class _OnlyBackward(torch.autograd.Function):
    """A linear layer whose output nothing reads, in a form that the compiler can trace."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return input.new_zeros(*input.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.saved_tensors[0], None


class _Product(torch.autograd.Function):
    """Saves no expanded weight and no fp32 activation, and adds the update in place both ways."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor | None, up: Tensor | None, layer: Any, scale: float) -> Tensor:
        ctx.layer, ctx.scale = layer, scale
        unused = layer.is_tail and replay.tails_are_unused()
        if unused:
            output = rows.new_zeros(len(rows), layer.out_features)
        else:
            output = nn.functional.linear(rows, layer.dense_weight(rows.dtype), layer.bias)
        if down is not None and up is not None:
            low = rows @ down.to(rows.dtype).T
            ctx.save_for_backward(rows, low, down, up)
            if not unused:
                output.addmm_(low, up.to(rows.dtype).T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype, saved = gradient.dtype, ctx.saved_tensors
        to_rows = gradient @ ctx.layer.dense_weight(dtype) if ctx.needs_input_grad[0] else None
        if not saved:
            return to_rows, None, None, None, None
        rows, low, down, up = saved
        to_low = gradient @ up.to(dtype)
        if to_rows is not None:
            to_rows.addmm_(to_low, down.to(dtype), alpha=ctx.scale)
        to_down, to_up = (to_low.T @ rows).float(), (gradient.T @ low).float()
        if ctx.scale != 1:
            to_down, to_up = to_down.mul_(ctx.scale), to_up.mul_(ctx.scale)
        return to_rows, to_down, to_up, None, None
