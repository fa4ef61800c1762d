"""What training holds for the trained weights, and what streaming their blocks moves off the card."""

import math
from dataclasses import dataclass

from trainer.memory import blocks as choose
from trainer.memory.settings import Settings
from trainer.memory.streaming import TWO_WAY_SLOTS
from trainer.optim.state import state_layout
from trainer.preflight.trace.block_sizes import BlockSizes
from trainer.recipe.schema import Recipe


@dataclass(frozen=True)
class StreamedBytes:
    """Of some blocks together."""

    weights: int = 0
    state: int = 0
    gradients: int = 0
    """None wait on the host if each is used as it arrives."""
    slots: int = 0
    """On the card."""

    @property
    def on_host(self) -> int:
        return self.weights + self.state + self.gradients


class TrainedBytes:
    """Of the denoiser."""

    def __init__(self, recipe: Recipe, settings: Settings, sizes: BlockSizes) -> None:
        self._sizes, self._keeps_gradients = sizes, not settings.step_in_backward
        self._state = {}
        for name, shapes in sizes.trained_shapes.items():
            layouts = (state_layout(recipe.optimizer.name, shape, math.prod(shape)) for shape in shapes)
            self._state[name] = sum(count * dtype.itemsize for each in layouts for count, dtype in each.values())
            if recipe.train.ema:
                self._state[name] += sizes.trained[name]
        self.weights = sum(sizes.trained.values())
        self.between_steps = self.weights + sum(self._state.values())
        self.during_a_step = self.between_steps
        if self._keeps_gradients:
            self.during_a_step += self.weights
        if recipe.method == "lora":  # whose gradients are never freed
            self.between_steps = self.during_a_step

    def streaming(self, count: int) -> StreamedBytes:
        """For a full fine-tune."""
        sizes, names = self._sizes, choose.streamed(self._sizes.blocks, count)
        weights = [sizes.frozen[name] + sizes.trained[name] for name in names]
        state = [self._state[name] for name in names]
        gradients = [sizes.trained[name] for name in names if self._keeps_gradients]
        slot = sum(max(each, default=0) for each in (weights, state, gradients))
        return StreamedBytes(sum(weights), sum(state), sum(gradients), min(TWO_WAY_SLOTS, len(names)) * slot)
