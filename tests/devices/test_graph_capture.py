"""What a capture leaves behind, against a stand-in that fails as the driver and torch 2.11 do."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from cuda_stand_in import StandIn

from trainer.devices.cuda.device import Cuda


class Driver:
    """A forbidden call voids the capture, and torch then never tells its allocator that the capture is over."""

    def __init__(self):
        self.sync_mode, self.is_void, self.allocates_to_pool = 0, False, False

    @contextmanager
    def graph(self, graph, pool, capture_error_mode):
        self.allocates_to_pool = True
        try:
            yield
        finally:
            if not self.is_void:
                self.end_pool(0, pool)

    def end_pool(self, index, pool):
        if not self.allocates_to_pool:
            raise RuntimeError("not currently recording")
        self.allocates_to_pool = False

    def wait(self):
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.forbidden_call()

    def forbidden_call(self):
        self.is_void = True
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.fixture
def driver(monkeypatch):
    StandIn(monkeypatch)
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "graph", driver.graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: driver.sync_mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(driver, "sync_mode", mode))
    monkeypatch.setattr(torch.cuda.memory, "_cuda_endAllocateToPool", driver.end_pool)
    return driver


def test_a_pass_that_waits_for_the_card_fails_without_voiding_the_capture(driver):
    with pytest.raises(RuntimeError, match="synchronizing"):
        Cuda(0).graph_capture()(driver.wait)
    assert (driver.is_void, driver.allocates_to_pool, driver.sync_mode) == (False, False, 0)


def test_a_voided_capture_is_ended_for_the_allocator_too(driver):
    with pytest.raises(RuntimeError, match="not permitted"):
        Cuda(0).graph_capture()(driver.forbidden_call)
    assert (driver.allocates_to_pool, driver.sync_mode) == (False, 0)


def test_an_earlier_passes_garbage_is_gone_before_the_capture(driver):
    activation = torch.ones(1, requires_grad=True) * 2
    activation.cycle, alive = activation, weakref.ref(activation)
    gc.collect()  # into the oldest generation, which is not collected by chance
    del activation
    assert Cuda(0).graph_capture()(lambda: alive() is None)()
