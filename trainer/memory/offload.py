"""Keeping checkpointed blocks' inputs on the host between forward and backward. The copies overlap the arithmetic."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.devices.transport import Transport, Wait


def is_worth_offloading(value: object) -> bool:
    """A block's other inputs are small, or shared by all blocks and so alive anyway."""
    return isinstance(value, Tensor) and value.requires_grad and value.ndim >= 3


class OffloadedInputs:
    """One call's, by position."""

    def __init__(self, stored: dict[int, Tensor], transport: Transport, earlier: "OffloadedInputs | None") -> None:
        self._stored, self._transport = stored, transport
        self._earlier = weakref.ref(earlier) if earlier else None
        self._arriving: tuple[dict[int, Tensor], Wait] | None = None

    def take(self) -> dict[int, Tensor]:
        """Back on the device."""
        self._request()
        assert self._arriving
        (tensors, wait), self._arriving, self._stored = self._arriving, None, {}
        wait()
        return tensors

    def request_next(self) -> None:
        """Starts on the inputs that backward needs after these."""
        if self._earlier and (earlier := self._earlier()):
            earlier._request()

    def _request(self) -> None:
        if self._arriving is None:
            tensors = {place: self._transport.empty(each.shape, each.dtype) for place, each in self._stored.items()}
            self._arriving = tensors, self._transport.start([(tensors[p], each) for p, each in self._stored.items()])


class Offloader:
    """A model's pinned buffers, kept from step to step and grown to the largest bucket."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._latest: OffloadedInputs | None = None

    @contextmanager
    def sending(self, block: str, inputs: dict[int, Tensor]) -> Iterator[OffloadedInputs]:
        """The block runs within this. Its inputs are alive that long anyway, so the overlap takes no memory."""
        sources = {position: tensor.detach().contiguous() for position, tensor in inputs.items()}
        stored = {position: self._buffer_for((block, position), tensor) for position, tensor in sources.items()}
        wait = self._transport.start([(stored[position], tensor) for position, tensor in sources.items()])
        self._latest = OffloadedInputs(stored, self._transport, self._latest)
        try:
            yield self._latest
        finally:
            wait()

    def _buffer_for(self, key: tuple[str, int], tensor: Tensor) -> Tensor:
        if key not in self._buffers or len(self._buffers[key]) < tensor.nbytes:
            self._buffers.pop(key, None)
            self._buffers[key] = self._transport.host_empty([tensor.nbytes], torch.uint8, pinned=True)
        return self._buffers[key][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
