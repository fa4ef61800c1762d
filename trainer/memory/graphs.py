"""Replaying a pass from a CUDA graph, for models that are bound by kernel launches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
Pass = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class _Captured:
    inputs: Batch
    replay: Callable[[], Tensor]
    referenced: Any
    """What modules had cached for this shape. The graph reads it, so it must outlive a change of shape."""


class Graphs:
    """One graph for each shape of batch. Gradients add into buffers that stay in place, so passes accumulate."""

    def __init__(self, run: Pass, model: nn.Module, capture: Callable[[Pass, Batch], Callable[[], Tensor]]) -> None:
        self._run, self._model, self._capture = run, model, capture
        self._captured: dict[tuple, _Captured] = {}

    def __call__(self, batch: Batch) -> Tensor:
        shape = tuple((name, tensor.shape) for name, tensor in batch.items())
        if captured := self._captured.get(shape):
            for name, tensor in batch.items():
                captured.inputs[name].copy_(tensor)
            return captured.replay()
        # The first pass runs plainly, which also makes the allocations that a capture forbids.
        loss = self._run(batch)
        replay = self._capture(self._run, batch)
        self._captured[shape] = _Captured(batch, replay, [vars(module).copy() for module in self._model.modules()])
        return loss


class CudaCapture:
    """Capturing records kernels and runs none. All graphs share one pool, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Pass, batch: Batch) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            loss = run(batch)

        def replay() -> Tensor:
            graph.replay()
            return loss

        return replay
