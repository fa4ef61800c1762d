"""Frozen blocks that live on the host and pass through two slots on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer.devices.transport import Copies, Transport, Wait
from trainer.weights import LazyTensor

SLOTS = 2
_ALIGNMENT = 256


@dataclass(frozen=True)
class ParameterSlot:
    """An attribute of a layer, and the tensor that goes there."""

    owner: nn.Module
    attribute: str
    tensor: LazyTensor


def padded_bytes(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Streamer:
    """A block always uses the same slot, so its parameters are views of that slot for good.

    What autograd saved of them in forward is therefore right again once the block is fetched for backward.
    """

    def __init__(self, blocks: Sequence[Sequence[ParameterSlot]], transport: Transport, from_disk: bool) -> None:
        self._transport = transport
        self._blocks = blocks
        sizes = [sum(padded_bytes(parameter.tensor.nbytes) for parameter in block) for block in blocks]
        self._slots = [transport.empty([max(sizes)], torch.uint8) for _ in blocks[:SLOTS]]
        self._holding: dict[int, int] = {}
        self._arriving: dict[int, Wait] = {}
        self._on_host: list[Tensor] = []
        for index, block in enumerate(blocks):
            # Through `.data`, which has its own version counter: refilling a slot is not a change of the weights.
            for parameter, view in zip(block, _views(self._slots[index % SLOTS].data, block), strict=True):
                setattr(parameter.owner, parameter.attribute, nn.Parameter(view, requires_grad=False))
            if not from_disk:
                self._on_host.append(transport.host_empty([sizes[index]], torch.uint8, pinned=True))
                for parameter, view in zip(block, _views(self._on_host[-1], block), strict=True):
                    view.copy_(parameter.tensor.read())

    def fetch(self, index: int, direction: int) -> None:
        """Makes block `index` usable, and starts on the next one in `direction`, whose slot is now free."""
        self._request(index)
        if wait := self._arriving.pop(index % SLOTS, None):
            wait()
        if 0 <= index + direction < len(self._blocks):
            self._request(index + direction)

    def forget(self) -> None:
        """Has every block copied anew."""
        while self._arriving:
            self._arriving.popitem()[1]()
        self._holding.clear()

    def _request(self, index: int) -> None:
        slot = index % SLOTS
        if self._holding.get(slot) != index:
            if unfinished := self._arriving.pop(slot, None):
                unfinished()
            self._holding[slot] = index
            self._arriving[slot] = self._transport.start(self._copies(index))

    def _copies(self, index: int) -> Copies:
        slot, block = self._slots[index % SLOTS], self._blocks[index]
        if self._on_host:
            return [(slot[: len(self._on_host[index])], self._on_host[index])]
        return [(view, parameter.tensor.read()) for parameter, view in zip(block, _views(slot, block), strict=True)]


def _views(buffer: Tensor, block: Sequence[ParameterSlot]) -> list[Tensor]:
    views, offset = [], 0
    for parameter in block:
        tensor = parameter.tensor
        views.append(buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        offset += padded_bytes(tensor.nbytes)
    return views
