"""What a checkpointed block's second run can leave out: its attention, and its last linear layers."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks


@dataclass
class Tape:
    keep_attention: bool = False
    skip_tails: bool = False
    replaying: bool = False
    kept: deque["_KeptAttention"] = field(default_factory=deque)


class _Current(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None


_current = _Current()


@contextmanager
def running(tape: Tape) -> Iterator[None]:
    _current.tape = tape
    try:
        yield
    finally:
        _current.tape = None


def tails_are_unused() -> bool:
    tape = _current.tape
    return tape is not None and tape.replaying and tape.skip_tails


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, worth_keeping: bool = True
) -> Tensor:
    """Scaled dot-product attention over (batch, tokens, heads, width). `mask` is as torch's own function takes it."""
    tape = _current.tape
    if tape is None or not (tape.keep_attention and worth_keeping):
        return _attend(query, key, value, mask=mask)
    return _keep_or_recall(query, key, value, mask)


@torch._disable_dynamo
def _keep_or_recall(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    tape = _current.tape
    assert tape
    # The kept graph finds its inputs by their layout, which both runs must therefore share.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if tape.replaying:
        return _Recall.apply(tape.kept.popleft(), query, key, value)
    tape.kept.append(_KeptAttention(query, key, value, mask=mask))
    return tape.kept[-1].output.detach()


def _attend(*inputs: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


class _KeptAttention:
    """One attention call's own small graph, holding its output but not its inputs, which the replay supplies.

    Going through autograd makes this work with whichever kernel torch picks.
    """

    def __init__(self, *inputs: Tensor, mask: Tensor | None) -> None:
        supplied: list[Tensor] = []
        starts = [(tensor.untyped_storage()._cdata, tensor.storage_offset()) for tensor in inputs]

        def pack(saved: Tensor) -> Any:
            start = saved.untyped_storage()._cdata, saved.storage_offset()
            return (starts.index(start), saved.shape, saved.stride()) if start in starts else saved.detach()

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else supplied[packed[0]].as_strided(*packed[1:])

        with torch.enable_grad(), saved_tensors_hooks(pack, unpack):
            tracked = _Track.apply(torch.empty(0, requires_grad=True), *inputs)
            self.output = _attend(*tracked, mask=mask)
            self.edges = [get_gradient_edge(tensor) for tensor in tracked]
        self.supplied = supplied


class _Track(torch.autograd.Function):
    """Makes tensors require gradients without making them leaves, which the graph would keep alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)


class _Recall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: _KeptAttention, *inputs: Tensor) -> Tensor:
        ctx.kept = kept
        ctx.save_for_backward(*inputs)
        return kept.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, ctx.kept = ctx.kept, None
        kept.supplied.extend(tensor.detach() for tensor in ctx.saved_tensors)
        gradients = torch.autograd.grad(kept.output, kept.edges, gradient)
        kept.supplied.clear()
        return None, *gradients
