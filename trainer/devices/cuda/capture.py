"""Recording a CUDA graph, and cleaning up what torch leaves when the driver voids the recording."""

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


def captured(run: Callable[[], Tensor], device: torch.device, pool: Any) -> Callable[[], Tensor]:
    """Returns the replay. After a failure, the graph has no share in `pool`."""
    graph, has_begun = torch.cuda.CUDAGraph(), False
    # A capture that fails would otherwise leave its own stream current.
    restoring = torch.cuda.stream(torch.cuda.current_stream(device))
    try:
        with restoring, torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"), _never_waiting():
            has_begun = True
            result = run()
    except Exception:
        if has_begun and _is_void(graph):
            _abandon(graph, device, pool)
        else:
            graph.reset()  # now, and not whenever the traceback that holds it goes
        raise

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _is_void(graph: torch.cuda.CUDAGraph) -> bool:
    try:
        graph.pool()
    except RuntimeError:  # it answers only after a capture that has ended well
        return True
    return False


def _abandon(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Does what torch does at the end of a good capture, and when its graph is destroyed."""
    with suppress(RuntimeError):  # torch 2.13 has done this itself
        torch.cuda.memory._cuda_endAllocateToPool(device.index, pool)
    torch.cuda.memory._cuda_releasePool(device.index, pool)
    # Some builds release a void graph's pool in its destructor, and a second release aborts the process. Nothing
    # tells those builds apart, so the graph, which holds no other memory, is never destroyed: not even at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
    # In torch 2.11 the generator's state still counts as being captured, and refuses to draw. A copy does not.
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Has torch refuse to wait for the card. The driver's own refusal voids a capture, and hides the cause."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
