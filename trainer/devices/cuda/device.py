"""An NVIDIA card, to a run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from trainer.devices.backend import GIB, MIB
from trainer.devices.cards import Card
from trainer.devices.cuda import driver
from trainer.devices.cuda.backend import CudaBackend
from trainer.devices.cuda.capture import captured
from trainer.devices.cuda.transport import CudaTransport
from trainer.devices.device import Capture, Device, Peak
from trainer.devices.transport import Transport

# cuBLAS, cuDNN, Triton and the driver allocate outside torch's allocator, and fail with plain errors.
_FAILED_ALLOCATION = ("ALLOC_FAILED", "ALLOCATION_FAILED")
# These have other causes too, but on a full card they mean that it is full.
_SYMPTOMS_OF_A_FULL_CARD = (
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "CUBLAS_STATUS_NOT_INITIALIZED",
)
_NEARLY_FULL_SHARE = 0.1
_NEARLY_FULL_BYTES = 512 * MIB
_LARGEST_CONTEXT = 2 * GIB
_TIMED_BYTES = 32 * MIB
_TIMED_COPIES = 3


class Cuda(Device):
    backend = CudaBackend()

    def __init__(self, index: int) -> None:
        self.index, self.torch_device = index, torch.device("cuda", index)
        self._cap = self._refusals_at_cap = 0
        self._free_without_context: int | None = None

    def card(self) -> Card:
        return driver.read_card(self.index)

    def free_bytes(self) -> int:
        return driver.free_bytes(self.index)

    def activate(self) -> None:
        if not self.is_in_use():
            self._free_without_context = driver.free_bytes_by_nvml(self.index)
        torch.cuda.set_device(self.torch_device)
        # Autograd's thread would make its own cuBLAS and cuDNN handles in the first step, when the card is fullest.
        values = torch.zeros(1, 8, 8, 8, device=self.torch_device).requires_grad_()
        products = torch.nn.functional.linear(values, values[0, 0], values[0, 0, 0])
        torch.nn.functional.conv2d(products, values).sum().backward()

    def transport(self) -> Transport:
        return CudaTransport(self.torch_device)

    def cap(self, nbytes: int) -> None:
        total = torch.cuda.get_device_properties(self.torch_device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(nbytes, 0) / total), self.torch_device)
        self._cap, self._refusals_at_cap = nbytes, self._refusals()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def take_peak(self) -> Peak:
        card = self.torch_device
        peak = Peak(torch.cuda.max_memory_allocated(card), torch.cuda.max_memory_reserved(card))
        torch.cuda.reset_peak_memory_stats(card)
        return peak

    def watch_allocator(self) -> Any:
        return nullcontext(_CounterWatch(self))

    def bytes_outside_allocator(self) -> int | None:
        reserved = torch.cuda.memory_reserved(self.torch_device)
        if own := driver.own_bytes(self.index):
            return own - reserved if own > reserved else None
        free = driver.free_bytes_by_nvml(self.index)
        if free is None or self._free_without_context is None:
            return None
        outside = self._free_without_context - free - reserved
        # Beyond these bounds, it is another program that has taken memory or given it back.
        return outside if 0 < outside <= _LARGEST_CONTEXT else None

    def tells_processes_apart(self) -> bool:
        return bool(driver.own_bytes(self.index))

    def link_gbps(self) -> float:
        transport, seconds = self.transport(), []
        source = transport.host_empty([_TIMED_BYTES], torch.uint8, pinned=True)
        destination = transport.empty([_TIMED_BYTES], torch.uint8)
        for _ in range(_TIMED_COPIES):  # an idle link runs at a lower rate, until it is used
            self.synchronize()
            started = time.perf_counter()
            destination.copy_(source, non_blocking=True)
            self.synchronize()
            seconds.append(time.perf_counter() - started)
        return _TIMED_BYTES / min(seconds) / 1e9

    def is_in_use(self) -> bool:
        return driver.has_context(self.index)

    def graph_capture(self) -> Capture:
        pool = torch.cuda.graph_pool_handle()  # only one graph runs at a time, so they all share it

        def capture(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
            # Garbage can hold an earlier pass's autograd nodes, which would tie the capture to that pass's stream.
            self.release()
            return captured(run, self.torch_device, pool)

        return capture

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def is_out_of_memory(self, error: BaseException) -> bool:
        if super().is_out_of_memory(error):
            return True
        if not isinstance(error, RuntimeError):
            return False
        if any(sign in str(error) for sign in _FAILED_ALLOCATION):
            return True
        return any(sign in str(error) for sign in _SYMPTOMS_OF_A_FULL_CARD) and self._is_nearly_full()

    def _is_nearly_full(self) -> bool:
        with suppress(RuntimeError):  # after some errors the context answers nothing
            if self._refusals() > self._refusals_at_cap:  # cuDNN's search for a kernel swallows the allocator's error
                return True
            room, total = torch.cuda.mem_get_info(self.torch_device)
            if self._cap:
                room = min(room, self._cap - torch.cuda.memory_allocated(self.torch_device))
            return room < max(_NEARLY_FULL_BYTES, _NEARLY_FULL_SHARE * (self._cap or total))
        return False

    def _refusals(self) -> int:
        return torch.cuda.memory_stats(self.torch_device).get("num_ooms", 0)


class _CounterWatch:
    def __init__(self, device: Cuda) -> None:
        self._device = device
        self.peaks: dict[str, Peak] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._device.release()
        self._device.take_peak()
        yield
        self.peaks.setdefault(name, Peak()).raise_to(self._device.take_peak())
