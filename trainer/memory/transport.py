"""The one seam through which tensors move between the host and the device."""

import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from trainer.terminal import warn

Copies = Sequence[tuple[Tensor, Tensor]]
"""Pairs of destination and source."""

Wait = Callable[[], object]


def transport_for(device: torch.device) -> "Transport":
    return CudaTransport(device) if device.type == "cuda" else Transport()


class Transport:
    """For the CPU. It really copies, so that a CPU run has a GPU run's structure and its faults."""

    device = torch.device("cpu")
    chunk_values = 1 << 17
    """How many values the optimizer works on at once: here, few enough to stay in the cache."""
    synchronous = True
    """Whether `start` has finished its copies when it returns."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype, pinned: bool = False) -> Tensor:
        """Taken from the system, since torch rounds pinned memory up to a power of two."""
        count = math.prod(shape)
        pages = mmap.mmap(-1, max(count, 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype)[:count].view(tuple(shape))

    def to_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.empty(tensor.shape, dtype or tensor.dtype).copy_(tensor, non_blocking=tensor.device.type == "cpu")

    def to_host(self, tensor: Tensor) -> Tensor:
        return self.host_empty(tensor.shape, tensor.dtype).copy_(tensor)

    def start(self, copies: Copies) -> Wait:
        """Starts copies to the device after the work queued so far. Their result is undefined until waited for."""
        for destination, source in copies:
            destination.copy_(source)
        return lambda: None

    def on_host(self) -> "Transport":
        """For computing on the CPU while the run is on the device."""
        return Transport()


class CudaTransport(Transport):
    chunk_values = 1 << 23
    synchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device, self._can_pin = device, True
        self._side = torch.cuda.Stream(device)
        # A copy from pageable memory blocks its caller, which should be queueing kernels meanwhile.
        self._copier = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype, pinned: bool = False) -> Tensor:
        tensor = super().host_empty(shape, dtype)
        if pinned and self._can_pin:
            self._pin(tensor)
        return tensor

    def start(self, copies: Copies) -> Wait:
        if self.synchronous:
            return super().start(copies)
        free = torch.cuda.current_stream(self.device).record_event()
        if all(source.is_pinned() for _, source in copies):
            arrived = self._copy(copies, free)
            return lambda: torch.cuda.current_stream(self.device).wait_event(arrived)
        pending = self._copier.submit(self._copy, copies, free)
        return lambda: torch.cuda.current_stream(self.device).wait_event(pending.result())

    def _copy(self, copies: Copies, free: torch.cuda.Event) -> torch.cuda.Event:
        with torch.cuda.stream(self._side):
            self._side.wait_event(free)
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
                destination.record_stream(self._side)
            return self._side.record_event()

    def _pin(self, tensor: Tensor) -> None:
        runtime, address = torch.cuda.cudart(), tensor.data_ptr()

        def unpin(pages: object) -> None:
            # The collector may call this on a thread whose current device is the first card.
            with torch.cuda.device(self.device):
                torch.cuda.synchronize(self.device)
                runtime.cudaHostUnregister(address)

        if int(runtime.cudaHostRegister(address, tensor.nbytes, 0)):  # Windows pins at most half of RAM, WSL far less
            self._can_pin = False
            warn("The driver will not pin more memory. The rest is copied from ordinary RAM, which is slower.")
            with suppress(RuntimeError):  # the next kernel launch reports, and so clears, the error
                self.empty([1], torch.float32).fill_(1)
            return
        # The finaliser holds the storage, so the pages outlive their registration.
        weakref.finalize(tensor, unpin, tensor.untyped_storage()).atexit = False
