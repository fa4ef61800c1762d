"""A whole run on `cuda:1`, against a stand-in for CUDA that keeps tensors on the CPU and records every call."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch
from harness import assert_same_weights
from run_helpers import PRIOR, SAMPLES, before_calls, raising

from trainer.memory.transport import CudaTransport
from trainer.run.stepper import Stepper

_NEED_A_CONTEXT = (
    *("empty_cache", "synchronize", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"),
    *("memory_allocated", "memory_reserved"),
)


class StandIn:
    """Two cards. As in CUDA, each thread starts on card 0. Whatever is not imitated here fails for lack of a GPU."""

    def __init__(self, monkeypatch):
        self.calls, self._thread, self.pinning_status = set(), threading.local(), 0
        stream = mock.Mock()
        functions = {name: self._recorder(name) for name in _NEED_A_CONTEXT} | {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "get_arch_list": lambda: ["sm_80"],
            "set_device": self._set_device,
            "device": self._on_device,
            "get_device_properties": self._properties,
            "mem_get_info": self._recorder("mem_get_info", (20 << 30, 24 << 30)),
            "set_per_process_memory_fraction": lambda fraction, device=None: self._note("cap", device),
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

    def _note(self, name, device=None):
        index = getattr(device, "index", device)
        self.calls.add((name, getattr(self._thread, "index", 0) if index is None else index))

    def _recorder(self, name, result=0):
        return lambda device=None: self._note(name, device) or result

    def _set_device(self, device):
        self._thread.index = getattr(device, "index", device)
        self._note("set_device")

    @contextmanager
    def _on_device(self, device):
        before = getattr(self._thread, "index", 0)
        self._set_device(device)
        yield
        self._thread.index = before

    def _properties(self, device=None):
        self._note("probe", device)
        return SimpleNamespace(name="RTX 3090", major=8, minor=6, total_memory=24 << 30, uuid="1")

    def _generator(self, index):
        def method(name):
            return lambda *args: self._note("seed", index) or getattr(torch.default_generator, name)(*args)

        return SimpleNamespace(**{name: method(name) for name in ("manual_seed", "get_state", "set_state")})

    def _factory(self, real):
        def make(*args, device=None, **kwargs):
            if device is not None and torch.device(device).type == "cuda":
                device = self._note("allocate", torch.device(device))
            return real(*args, **kwargs, **({} if device is None else {"device": device}))

        return make


def test_a_process_touches_only_its_own_gpu(job):
    levers = {"vram": 24, "streamed_blocks": "all", "checkpointing": "all", "offload_activations": True}
    job = job.but(prior=PRIOR, samples=SAMPLES, validation={"hold_out": 1}, lora={"dropout": 0.1}, memory=levers)
    expected = job.but("cpu").run()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")
        patch.setenv("LOCAL_RANK", "1")
        cuda = StandIn(patch)
        # Running out of memory makes it probe again, clear the cache and load a checkpoint.
        with before_calls(Stepper, "take", {2}, raising(torch.OutOfMemoryError)):
            weights = job.run()
        gc.collect()
    assert_same_weights(weights, expected)
    assert {"probe", "mem_get_info", "allocate", "seed", "pin", "cap", "empty_cache"} <= {
        name for name, _ in cuda.calls
    }
    assert [call for call in cuda.calls if call[1] != 1] == []


def test_memory_that_the_driver_will_not_pin_stays_pageable(monkeypatch, capsys):
    cuda = StandIn(monkeypatch)
    cuda.pinning_status, transport = 2, CudaTransport(torch.device("cuda", 1))
    assert [transport.host_empty([4], torch.uint8, pinned=True).sum() for _ in range(2)] == [0, 0]
    gc.collect()
    assert "unpin" not in dict(cuda.calls)
    assert capsys.readouterr().err.count("will not pin") == 1
