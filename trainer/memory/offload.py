"""Keeping a checkpointed block's inputs on the host between forward and backward."""

import torch
from torch import Tensor

from trainer.memory.transport import Transport


class InputStore:
    """One block's pinned buffers, kept from step to step and grown to the largest bucket."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._buffers: dict[int, Tensor] = {}

    @staticmethod
    def takes(tensor: Tensor) -> bool:
        """The other inputs are small, or shared by all blocks and so alive anyway."""
        return tensor.requires_grad and tensor.ndim >= 3

    def put(self, position: int, tensor: Tensor) -> Tensor:
        if position not in self._buffers or len(self._buffers[position]) < tensor.nbytes:
            self._buffers.pop(position, None)
            self._buffers[position] = self._transport.host_empty([tensor.nbytes], torch.uint8, pinned=True)
        stored = self._buffers[position][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        return stored.copy_(tensor, non_blocking=True)

    def get(self, stored: Tensor) -> Tensor:
        return self._transport.to_device(stored)
