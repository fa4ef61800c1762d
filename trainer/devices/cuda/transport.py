"""Copies between pinned memory and a card, on a stream for each direction."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from trainer.devices.cuda.backend import CudaBackend
from trainer.devices.transport import Copies, Transport, Wait
from trainer.events import warn


class CudaTransport(Transport):
    chunk_values = CudaBackend.chunk_values
    can_overlap = True
    synchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device, self._can_pin = device, True
        self._inward, self._outward = torch.cuda.Stream(device), torch.cuda.Stream(device)
        # A copy with pageable memory blocks its caller, which should be queueing kernels meanwhile.
        self._copier = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype, pinned: bool = False) -> Tensor:
        tensor = super().host_empty(shape, dtype)
        if pinned and self._can_pin:
            self._pin(tensor)
        return tensor

    def staging(self, nbytes: int) -> Tensor:
        """From torch's pool of pinned memory, which reuses a buffer only once its copy is done."""
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._can_pin)

    def start(self, copies: Copies) -> Wait:
        if self.synchronous:
            return super().start(copies)
        free = torch.cuda.current_stream(self.device).record_event()
        if all(destination.is_pinned() or source.is_pinned() for destination, source in copies):
            arrived = self._copy_aside(copies, free)
            return lambda: torch.cuda.current_stream(self.device).wait_event(arrived)
        pending = self._copier.submit(self._copy_aside, copies, free)
        return lambda: torch.cuda.current_stream(self.device).wait_event(pending.result())

    def finish(self) -> None:
        torch.cuda.synchronize(self.device)

    def _copy_aside(self, copies: Copies, free: torch.cuda.Event) -> torch.cuda.Event:
        side = self._outward if any(source.is_cuda for _, source in copies) else self._inward
        with torch.cuda.stream(side):
            side.wait_event(free)
            for destination, source in copies:
                self._copy_in(destination, source)
                if destination.is_cuda:  # it may be dropped unread, as after running out of memory
                    destination.record_stream(side)
            return side.record_event()

    def _copy_in(self, destination: Tensor, source: Tensor) -> Tensor:
        if source.is_cpu:
            # A copy that changes the type would stage the source's type on the card, where no trace sees it.
            return destination.copy_(source.to(destination.dtype), non_blocking=True)
        return destination.copy_(source, non_blocking=destination.is_pinned())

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
