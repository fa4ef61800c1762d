"""What the tracer knows about single operators: which touch memory, and their arithmetic."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils.flop_counter import flop_registry

from trainer.memory.eight_bit_kernel import EIGHT_BIT_LINEAR, copied_bytes
from trainer.preflight.trace.usage import Product

aten = torch.ops.aten
DEVICE_OF = torch.ops.prim.device.default
READ_VALUE = aten._local_scalar_dense.default
COPY = aten.copy_.default

_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_on_skeleton(inputs: list[Tensor], kwargs: dict) -> bool:
    """Skeletons are built on the meta device, and take no memory."""
    if inputs:
        return not isinstance(inputs[0], FakeTensor) and inputs[0].is_meta
    return str(kwargs.get("device")) == "meta"


def run_for_real(func: Any, args: tuple, kwargs: dict) -> Any:
    with unset_fake_temporarily():
        return func(*args, **kwargs)


def only_allocates(func: Any) -> bool:
    return func.overloadpacket in _ALLOCATORS


def flops(func: Any, args: tuple, kwargs: dict, result: Any) -> int:
    if func is ATTENTION:
        return 4 * args[0].numel() * args[1].shape[-2]
    if func is ATTENTION_BACKWARD:
        return 10 * args[1].numel() * args[2].shape[-2]
    if func is EIGHT_BIT_LINEAR:
        return 2 * args[0].numel() * len(args[1])
    formula = flop_registry.get(aten.addmm if func is aten.addmm_.default else func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def reordered_bytes(func: Any, args: tuple) -> int:
    """What an operator copies within one call, on any device."""
    return copied_bytes(*args) if func is EIGHT_BIT_LINEAR else 0


def product_of(func: Any, args: tuple) -> Product | None:
    if func not in (aten.mm.default, aten.addmm.default):
        return None
    first, second = args[-2:]
    return Product(len(first), len(second), second.shape[1], second.is_contiguous())
