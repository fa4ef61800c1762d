"""Running a block without saving its activations, and again when backward reaches it."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.devices.transport import Transport
from trainer.memory import replay
from trainer.memory.offload import Offloader, is_worth_offloading


@dataclass(frozen=True)
class Checkpointing:
    block: str
    transport: Transport
    keep_attention: bool = False
    skip_tails: bool = False
    has_dropout: bool = False
    offloader: Offloader | None = None

    def run(self, function: Callable[..., tuple], inputs: list[Any], before_replay: Callable[[], None]) -> tuple:
        """`function` takes the inputs as one list, and returns a flat tuple of tensors and Nones."""
        # The anchor makes backward come here for the block's own parameters when no input needs a gradient.
        return _Recompute.apply(self, function, before_replay, torch.empty(0, requires_grad=True), *inputs)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: Checkpointing, function: Callable, before_replay: Callable, anchor: Tensor, *inputs: Any
    ) -> tuple:
        kind = how.transport.device.type
        ctx.how, ctx.function, ctx.before_replay = how, function, before_replay
        # On a GPU backward has a thread of its own, which would not see the compiler's settings.
        ctx.context = contextvars.copy_context()
        ctx.tape = replay.Tape(how.keep_attention, how.skip_tails)
        ctx.autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        ctx.random_state = how.transport.generator.get_state() if how.has_dropout else None
        ctx.inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        ctx.offloaded = None
        ctx.set_materialize_grads(False)
        with replay.running(ctx.tape):
            if how.offloader is None:
                return function(inputs)
            large = {position: value for position, value in enumerate(inputs) if is_worth_offloading(value)}
            for position in large:
                ctx.inputs[position] = None
            with how.offloader.sending(how.block, large) as ctx.offloaded:
                return function(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        how, inputs, ctx.inputs = ctx.how, ctx.inputs, None
        if ctx.offloaded:  # first, so as not to queue behind the next block's weights
            for position, value in ctx.offloaded.take().items():
                inputs[position] = value
        ctx.before_replay()
        if ctx.offloaded:
            ctx.offloaded.request_next()
        wanted = ctx.needs_input_grad[4:]
        inputs = [value.requires_grad_() if needed else value for value, needed in zip(inputs, wanted, strict=True)]
        ctx.tape.replaying = True
        autocast = torch.autocast(how.transport.device.type, cache_enabled=False, **ctx.autocast)
        with torch.enable_grad(), autocast, replay.running(ctx.tape), _rewound(how.transport, ctx.random_state):
            outputs = ctx.context.run(ctx.function, inputs)
        pairs = zip(outputs, gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if used:
            torch.autograd.backward(*zip(*used, strict=True))
        to_inputs = [value.grad if needed else None for value, needed in zip(inputs, wanted, strict=True)]
        return None, None, None, None, *to_inputs


@contextmanager
def _rewound(transport: Transport, state: Tensor | None) -> Iterator[None]:
    if state is None:
        yield
        return
    generator = transport.generator
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
