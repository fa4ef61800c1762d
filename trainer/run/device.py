"""Preparing this process's own device, and measuring what it uses. No other GPU is touched."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer.allocator import SPILLS_INTO_RAM
from trainer.memory.quantisation import bitsandbytes_functions, broken_bitsandbytes
from trainer.memory.transport import Transport
from trainer.optim.updater import Updater
from trainer.preflight.machine import anonymous_memory
from trainer.recipe.schema import Optimizer

_SECONDS_BETWEEN_READINGS = 0.02


def take(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def cap_allocator(device: torch.device, nbytes: int, always: bool = False) -> None:
    """Where the driver would spill and crawl, a cap gives an error that the run recovers from."""
    if device.type == "cuda" and (always or SPILLS_INTO_RAM):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / total), device)


def release(device: torch.device) -> None:
    """Models hold reference cycles, so dropping one is not enough to free it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def check_bitsandbytes(transport: Transport) -> None:
    """It imports without its native library, and fails only at the first kernel."""
    bitsandbytes_functions()
    weight = torch.nn.Parameter(transport.empty([64, 64], torch.float32).zero_())
    weight.grad = torch.ones_like(weight)
    try:
        Updater({"probe": weight}, Optimizer(lr=1e-3), transport).step(1.0, norm=1.0)
        if not bool((weight < 0).all()):
            raise RuntimeError("its 8-bit update gave a wrong result")
    except (RuntimeError, OSError, AttributeError) as error:
        raise broken_bitsandbytes(error) from None


@dataclass
class Reading:
    tensor_bytes: int = 0
    """On a GPU, the allocator's peak of live tensors."""
    reserved_bytes: int = 0
    host_bytes: int = 0
    seconds: float = 0.0


class Meter:
    """Peaks and time by phase. A phase may be entered many times, and inside another, which then pauses."""

    def __init__(self, device: torch.device) -> None:
        self.readings: dict[str, Reading] = {}
        self._device = device
        self._current: Reading | None = None
        self._since = time.perf_counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SECONDS_BETWEEN_READINGS):
                self._read_host()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._current
        self._switch(self.readings.setdefault(name, Reading()))
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, following: Reading | None) -> None:
        now, reading, is_cuda = time.perf_counter(), self._current, self._device.type == "cuda"
        self._read_host()
        if reading:
            reading.seconds += now - self._since
            if is_cuda:
                reading.tensor_bytes = max(reading.tensor_bytes, torch.cuda.max_memory_allocated(self._device))
                reading.reserved_bytes = max(reading.reserved_bytes, torch.cuda.max_memory_reserved(self._device))
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(self._device)
        self._current, self._since = following, now

    def _read_host(self) -> None:
        if reading := self._current:
            reading.host_bytes = max(reading.host_bytes, anonymous_memory())
