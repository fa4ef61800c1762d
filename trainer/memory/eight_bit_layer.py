"""A frozen linear layer whose products can run in 8 bits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.devices.transport import Transport
from trainer.memory import eight_bit
from trainer.memory.eight_bit import EightBitWeight
from trainer.memory.linear import FrozenLinear
from trainer.memory.loading import load_weight
from trainer.weights import LazyTensor


class EightBitLinear(FrozenLinear):
    """Its `form` is `int8` or `fp8`. Outside `multiplying_in_8_bits`, it expands its weight at each use."""

    rotation: Tensor | None
    multiplies_in_8_bits = False

    @property
    def stored(self) -> EightBitWeight:
        return EightBitWeight.unpacked(self.packed, self.form, (self.out_features, self.in_features), self.rotation)

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        return self.stored.dense(dtype)

    def product(self, rows: Tensor) -> Tensor:
        if self.multiplies_in_8_bits and not self.output_is_unused:
            return self.stored.product(rows, self.bias)
        return super().product(rows)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        if self.multiplies_in_8_bits:
            return self.stored.input_gradient(gradient)
        return super().input_gradient(gradient)

    def forward(self, input: Tensor) -> Tensor:
        if not self.multiplies_in_8_bits:
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        output = _Product.apply(rows, self.bias, self.output_is_unused, *self.stored)
        return output.view(*input.shape[:-1], self.out_features)


class _Product(torch.autograd.Function):
    """It takes tensors and no layer, so that the compiler can trace it, and fuse the scaling with its neighbours."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, output_is_unused: bool, *parts: Any) -> Tensor:
        ctx.save_for_backward(*parts)
        weight = EightBitWeight(*parts)
        if output_is_unused:
            return rows.new_zeros(rows.shape[0], len(weight.values))
        return weight.product(rows, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return EightBitWeight(*ctx.saved_tensors).input_gradient(gradient), None, None, None, None, None, None


def convert(
    layer: Any, source: LazyTensor, kind: str, dtype: torch.dtype, transport: Transport
) -> dict[str, LazyTensor]:
    """Makes a skeleton's layer an `EightBitLinear`. Returns the parameters that it has in place of its weight."""
    width = eight_bit.rotation_width(kind, source.shape)

    def read() -> Tensor:
        rotation = transport.to_device(eight_bit.hadamard(width)) if width else None
        return eight_bit.pack(load_weight(source, transport, dtype), kind, rotation)

    tensors = {"packed": LazyTensor((eight_bit.packed_bytes(source.shape),), torch.uint8, read)}
    if width:
        tensors["rotation"] = LazyTensor((width, width), dtype, partial(eight_bit.hadamard, width))
    layer.__class__, layer.form = EightBitLinear, kind
    layer.weight = layer.rotation = None
    for name, tensor in tensors.items():
        setattr(layer, name, nn.Parameter(torch.empty(tensor.shape, device="meta"), requires_grad=False))
    return tensors


def eight_bit_layers(module: nn.Module) -> list[EightBitLinear]:
    return [layer for layer in module.modules() if isinstance(layer, EightBitLinear)]


@contextmanager
def multiplying_in_8_bits(layers: Sequence[EightBitLinear]) -> Iterator[None]:
    """Around a forward pass and its backward pass together."""
    for layer in layers:
        layer.multiplies_in_8_bits = True
    try:
        yield
    finally:
        for layer in layers:
            layer.multiplies_in_8_bits = False
