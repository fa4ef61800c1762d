"""A stand-in for CUDA that keeps tensors on the CPU and records every call."""

import os
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch
from run_helpers import raising

from trainer.devices.backend import GIB, MIB

TOTAL = 24 * GIB
_NEED_A_CONTEXT = ("empty_cache", "synchronize", "reset_peak_memory_stats")
_COUNTERS = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")


class StandIn:
    """Two cards. As in CUDA, each thread starts on card 0. Whatever is not imitated here fails for lack of a GPU.

    The allocator's counters all say `held`. Tests set that, and the other figures that the driver would know.
    """

    def __init__(self, monkeypatch):
        self.calls, self._thread, self.pinning_status = set(), threading.local(), 0
        self.held, self.context, self.others, self.refusals = 0, 400 * MIB, 4 * GIB, 0
        self.history, self.caps, self._contexts, self._patch = [], [], set(), monkeypatch
        stream = mock.Mock()
        functions = {name: self._recorder(name) for name in _NEED_A_CONTEXT}
        functions |= {name: self._reader(name, lambda: self.held) for name in _COUNTERS}
        functions |= {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "memory_stats": self._reader("memory_stats", lambda: {"num_ooms": self.refusals}),
            "get_arch_list": lambda: ["sm_80"],
            "set_device": self._set_device,
            "device": self._on_device,
            "get_device_properties": self._properties,
            "mem_get_info": self._reader("mem_get_info", lambda: (self.free, TOTAL)),
            "set_per_process_memory_fraction": self._cap,
            "Stream": self._recorder("Stream", stream),
            "current_stream": self._recorder("current_stream", stream),
            "stream": lambda stream: self._note("stream") or nullcontext(),
            "cudart": lambda: SimpleNamespace(
                cudaHostRegister=lambda *_: self._note("pin") or self.pinning_status,
                cudaHostUnregister=lambda *_: self._note("unpin"),
            ),
            "default_generators": [self._generator(index) for index in range(2)],
            "manual_seed_all": lambda seed: self._note("seed", 0),
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        for name in ("empty", "zeros"):
            monkeypatch.setattr(torch, name, self._factory(getattr(torch, name)))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: bool(self._note("is_pinned")))
        monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVMLError, pynvml.NVML_ERROR_NOT_SUPPORTED))
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self._contexts.__contains__, raising=False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    @property
    def free(self):
        return TOTAL - self.others - self.held - (self.context if self._contexts else 0)

    def with_nvml(self, in_container=False):
        """In a container, the driver knows processes by other ids than their own."""
        pid = os.getpid() + 1 if in_container else os.getpid()
        answers = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
            "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(free=self.free),
            "nvmlDeviceGetComputeRunningProcesses": lambda handle: [
                SimpleNamespace(pid=pid, usedGpuMemory=self.context + self.held)
            ],
        }
        for name, answer in answers.items():
            self._patch.setattr(pynvml, name, answer)
        return self

    def end_process(self):
        self._contexts.clear()
        self.held = 0

    def _cap(self, fraction, device=None):
        self._note("cap", device)
        self.caps.append(round(fraction * TOTAL))

    def _reader(self, name, read):
        return lambda device=None: self._note(name, device) or read()

    def _note(self, name, device=None):
        index = getattr(device, "index", device)
        self.calls.add((name, getattr(self._thread, "index", 0) if index is None else index))
        self.history.append(name)

    def _recorder(self, name, result=0):
        return lambda device=None: self._note(name, device) or result

    def _set_device(self, device):
        self._thread.index = getattr(device, "index", device)
        self._contexts.add(self._thread.index)
        self._note("set_device")

    @contextmanager
    def _on_device(self, device):
        before = getattr(self._thread, "index", 0)
        self._set_device(device)
        yield
        self._thread.index = before

    def _properties(self, device=None):
        self._note("probe", device)
        return SimpleNamespace(name="RTX 3090", major=8, minor=6, total_memory=TOTAL, uuid="1")

    def _generator(self, index):
        def method(name):
            return lambda *args: self._note("seed", index) or getattr(torch.default_generator, name)(*args)

        return SimpleNamespace(**{name: method(name) for name in ("manual_seed", "get_state", "set_state")})

    def _factory(self, real):
        def make(*args, device=None, pin_memory=False, **kwargs):
            if device is not None and torch.device(device).type == "cuda":
                device = self._note("allocate", torch.device(device))
            return real(*args, **kwargs, **({} if device is None else {"device": device}))

        return make
