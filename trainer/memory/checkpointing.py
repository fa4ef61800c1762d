"""Running a block without saving its activations, and again when backward reaches it."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.memory import replay
from trainer.memory.offload import InputStore


@dataclass(frozen=True)
class Checkpointing:
    device: torch.device
    keep_attention: bool = False
    skip_tails: bool = False
    has_dropout: bool = False
    store: InputStore | None = None

    def run(self, function: Callable[..., Any], inputs: list[Any], before_replay: Callable[[], None]) -> Any:
        # The anchor makes backward come here for the block's own parameters when no input needs a gradient.
        return _Recompute.apply(self, function, before_replay, torch.empty(0, requires_grad=True), *inputs)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: Checkpointing, function: Callable, before_replay: Callable, anchor: Tensor, *inputs: Any
    ) -> Any:
        kind = how.device.type
        ctx.how, ctx.function, ctx.before_replay = how, function, before_replay
        # On a GPU backward has a thread of its own, which would not see the compiler's settings.
        ctx.context = contextvars.copy_context()
        ctx.tape = replay.Tape(how.keep_attention, how.skip_tails)
        ctx.autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        ctx.random_state = _generator(how.device).get_state() if how.has_dropout else None
        ctx.inputs, ctx.offloaded = list(inputs), set()
        for position, value in enumerate(inputs):
            if isinstance(value, Tensor) and how.store and how.store.takes(value):
                ctx.inputs[position] = how.store.put(position, value)
                ctx.offloaded.add(position)
            elif isinstance(value, Tensor):
                ctx.inputs[position] = value.detach()
        ctx.set_materialize_grads(False)
        with replay.running(ctx.tape):
            return function(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        how, inputs, ctx.inputs = ctx.how, ctx.inputs, None
        for position in ctx.offloaded:  # first, so as not to queue behind the next block's weights
            inputs[position] = how.store.get(inputs[position])
        ctx.before_replay()
        wanted = ctx.needs_input_grad[4:]
        inputs = [value.requires_grad_() if needed else value for value, needed in zip(inputs, wanted, strict=True)]
        ctx.tape.replaying = True
        autocast = torch.autocast(how.device.type, cache_enabled=False, **ctx.autocast)
        with torch.enable_grad(), autocast, replay.running(ctx.tape), _rewound(how.device, ctx.random_state):
            outputs = ctx.context.run(ctx.function, inputs)
        pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if used:
            torch.autograd.backward(*zip(*used, strict=True))
        return (
            None,
            None,
            None,
            None,
            *(value.grad if needed else None for value, needed in zip(inputs, wanted, strict=True)),
        )


def seed_dropout(device: torch.device, seed: int) -> None:
    _generator(device).manual_seed(seed)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def _rewound(device: torch.device, state: Tensor | None) -> Iterator[None]:
    if state is None:
        yield
        return
    generator = _generator(device)
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
