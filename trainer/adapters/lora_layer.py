"""peft's LoRA layers, with forward passes that work in the activations' own type."""

from typing import Any

import torch
from peft.tuners.lora import Conv2d, Linear
from torch import Tensor
from torch.nn.functional import conv2d

from trainer.adapters.adapter import ADAPTER
from trainer.memory.linear import FrozenLinear


class LeanLinear(Linear):
    gate: Tensor | None = None
    """Set by `StepDropout`."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, dropout = self.base_layer, self.lora_dropout[ADAPTER]
        down, up, scale = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight, self.scaling[ADAPTER]
        if self.gate is not None:
            up = up * self.gate
        if dropout.training and isinstance(dropout, torch.nn.Dropout):
            output = base(x) + (dropout(x) @ down.to(x.dtype).T) @ (up * scale).to(x.dtype).T
        else:
            output = _updated(base, x, down, up, scale)
        if not self.use_dora[ADAPTER]:
            return output
        norms = _row_norms(base.dense_weight(x.dtype), down, up * scale)
        change = (self.lora_magnitude_vector[ADAPTER].weight / norms - 1).to(x.dtype)
        return torch.addcmul(output, change, output if base.bias is None else output - base.bias)


class LeanConvolution(Conv2d):
    """peft's own saves an fp32 copy of its input, which is large at the latent's full resolution."""

    gate: Tensor | None = None
    """Set by `StepDropout`."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, down, up = self.base_layer, self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        if self.gate is not None:
            up = up * self.gate.view(-1, 1, 1)
        low = conv2d(self.lora_dropout[ADAPTER](x), down.to(x.dtype), None, base.stride, base.padding, base.dilation)
        return base(x) + conv2d(low, (up * self.scaling[ADAPTER]).to(x.dtype))


def _updated(base: FrozenLinear, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    if torch.compiler.is_compiling():  # which does its own fusing
        return base(x) + (x @ down.to(x.dtype).T) @ (up * scale).to(x.dtype).T
    rows = x.reshape(-1, base.in_features)
    return _UpdatedProduct.apply(rows, down, up, base, scale).view(*x.shape[:-1], base.out_features)


class _UpdatedProduct(torch.autograd.Function):
    """Saves no expanded weight and no fp32 activation, and adds the update in place both ways."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, base: FrozenLinear, scale: float) -> Tensor:
        ctx.base, ctx.scale = base, scale
        output, low = base.product(rows), rows @ down.to(rows.dtype).T
        ctx.save_for_backward(rows, low, down, up)
        if not base.output_is_unused:
            output.addmm_(low, up.to(rows.dtype).T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, down, up = ctx.saved_tensors
        to_rows = ctx.base.input_gradient(gradient) if ctx.needs_input_grad[0] else None
        to_low = gradient @ up.to(gradient.dtype)
        if to_rows is not None:
            to_rows.addmm_(to_low, down.to(gradient.dtype), alpha=ctx.scale)
        to_down, to_up = (to_low.T @ rows).float(), (gradient.T @ low).float()
        if ctx.scale != 1:
            to_down, to_up = to_down.mul_(ctx.scale), to_up.mul_(ctx.scale)
        return to_rows, to_down, to_up, None, None


@torch.no_grad()
def _row_norms(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Of `weight + up @ down`, without forming it. DoRA treats them as constants."""
    own = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    across = (weight @ down.to(weight.dtype).T).float()
    return (own + (up * (2 * across + up @ (down @ down.T))).sum(1)).sqrt()
