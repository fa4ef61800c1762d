"""LoRA and DoRA."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from trainer.adapters.adapter import LayerUpdate


@dataclass(frozen=True)
class LowRank(LayerUpdate):
    """Adds `up @ down` to a layer's weight. Any alpha is already folded into `up`."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None
    """DoRA: each row of the updated weight is then rescaled to this norm."""

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def is_additive(self) -> bool:
        return self.magnitude is None

    def tensors(self) -> dict[str, Tensor]:
        return {role: tensor for role, tensor in vars(self).items() if tensor is not None}

    def applied_to(self, weight: Tensor) -> Tensor:
        adapted = torch.addmm(weight, self.up.flatten(1), self.down.flatten(1))
        if self.magnitude is not None:
            adapted *= self.magnitude.reshape(-1, 1) / adapted.norm(dim=1, keepdim=True)
        return adapted

    def scaled(self, strength: float) -> Self:
        return replace(self, up=self.up * strength)

    def differs_from(self, start: Self | None) -> bool:
        untrained = torch.zeros_like(self.up.flatten(1))
        if start is not None:
            untrained[:, : start.rank] = start.up.flatten(1)
        return not torch.allclose(self.up.flatten(1), untrained, rtol=1e-7, atol=0)


def low_rank(update: LayerUpdate) -> LowRank:
    """For code that can handle no other kind."""
    assert isinstance(update, LowRank)
    return update
