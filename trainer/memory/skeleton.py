"""A network before its weights are loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def skeleton_of(build: Callable[[], nn.Module]) -> nn.Module:
    """Frozen. Its `stored_tensors` are on the meta device, and the buffers that no file holds have their values."""
    with torch.device("meta"):
        module = build().requires_grad_(False)
    stored = set(stored_tensors(module).values())
    buffers = module.named_buffers(remove_duplicate=False)
    computed = [name for name, buffer in buffers if buffer.is_meta and buffer not in stored]
    if computed:
        with _MatricesOnMeta():
            twin = build()
        for name in computed:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, twin.get_buffer(name))
    return module


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What a weight file supplies: the parameters, and buffers such as a batch norm's statistics."""
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    if buffers := dict(module.named_buffers()):
        saved = module.state_dict(keep_vars=True)
        tensors |= {name: buffer for name, buffer in buffers.items() if name in saved}
    return tensors


class _MatricesOnMeta(TorchFunctionMode):
    """Layers make their large weights with `torch.empty`. What they compute, such as a rotary table, stays real."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.empty:
            kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))
