"""Trained weights as flat tensors. A LoRA's hundreds of small ones share a few, and so a few kernel launches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainer.memory.sharding import is_sharded, local, shaped_like
from trainer.memory.transport import Transport

STATE_BLOCK = 256
"""8-bit state has a scale per this many values. Members start on such a boundary, so packing changes no result."""
SMALLEST_8BIT = 4096
"""As in bitsandbytes, smaller tensors keep 32-bit state."""


@dataclass(eq=False)
class Slab:
    members: dict[str, tuple[nn.Parameter, int]]
    """Each parameter, and where it starts."""
    is_text: bool
    packed: tuple[Tensor, Tensor] | None = None
    """Values and gradients, of which the members' are views. Otherwise there is one member."""
    state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.members))

    @property
    def first(self) -> nn.Parameter:
        return self.members[self.name][0]

    @property
    def values(self) -> Tensor:
        return self.packed[0] if self.packed else local(self.first).view(-1)

    @property
    def gradient(self) -> Tensor | None:
        if self.packed:
            return self.packed[1]
        return None if self.first.grad is None else local(self.first.grad).view(-1)

    @property
    def is_small(self) -> bool:
        return self.first.numel() < SMALLEST_8BIT

    @property
    def is_sharded(self) -> bool:
        return is_sharded(self.first)

    def clear_gradient(self) -> None:
        if self.packed:
            self.packed[1].zero_()
        else:
            self.first.grad = None

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        """Views by parameter, so that a checkpoint does not depend on the packing."""
        for name, (parameter, start) in self.members.items():
            count = local(parameter).numel()
            for key, state in self.state.items():
                if key.endswith("_scales"):
                    yield f"{name}/{key}", state[start // STATE_BLOCK : blocks_in(start + count)]
                else:
                    yield f"{name}/{key}", shaped_like(state[start : start + count], parameter)


def blocks_in(count: int) -> int:
    return -(-count // STATE_BLOCK)


def make_slabs(parameters: Mapping[str, nn.Parameter], pack: bool, transport: Transport) -> list[Slab]:
    """Names start with their component's."""
    if not pack:
        return [Slab({name: (parameter, 0)}, _is_text(name)) for name, parameter in parameters.items()]
    groups: dict[tuple[bool, bool], dict[str, nn.Parameter]] = {}
    for name, parameter in parameters.items():
        groups.setdefault((_is_text(name), parameter.numel() < SMALLEST_8BIT), {})[name] = parameter
    return [_pack(group, is_text, transport) for (is_text, _), group in groups.items()]


def _is_text(name: str) -> bool:
    return name.startswith("text_encoder")


def _pack(parameters: Mapping[str, nn.Parameter], is_text: bool, transport: Transport) -> Slab:
    members, size = {}, 0
    for name, parameter in parameters.items():
        members[name] = parameter, size
        size += blocks_in(parameter.numel()) * STATE_BLOCK
    values = transport.empty([size], torch.float32).zero_()
    for parameter, start in members.values():
        parameter.data = values.as_strided(parameter.shape, parameter.stride(), start).copy_(parameter.data)
    gradients = torch.zeros_like(values)
    for parameter, start in members.values():
        parameter.grad = gradients.as_strided(parameter.shape, parameter.stride(), start)
    return Slab(members, is_text, (values, gradients))
