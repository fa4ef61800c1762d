"""A stand-in for graph capture, with its contract: it records operators, and replays them and nothing else."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self._before = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        if func._schema.is_mutable:
            self._before.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def undo(self):
        """A capture runs nothing."""
        for tensor, before in reversed(self._before):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for place, value in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(place, torch.Tensor) and place is not value:
                    place.data.copy_(value)


class Captures:
    """In place of `Device.graph_capture()`. It counts what it was asked to do."""

    def __init__(self):
        self.captured = self.replayed = 0

    def __call__(self, run):
        self.captured += 1
        with Recorder() as recorder:
            result = run()
        recorder.undo()

        def replay():
            self.replayed += 1
            recorder.replay()
            return result

        return replay
