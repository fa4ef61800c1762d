"""A LoRA apart from any model or file format."""

from dataclasses import dataclass

from torch import Tensor

ADAPTER = "default"
"""The name under which peft holds it."""


@dataclass(frozen=True)
class LayerUpdate:
    """Adds `up @ down` to a layer's weight. Any alpha is already folded into `up`."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None
    """DoRA: each row of the updated weight is then rescaled to this norm."""

    @property
    def rank(self) -> int:
        return self.down.shape[0]


Adapter = dict[str, dict[str, LayerUpdate]]
"""By component, then by the layer's name in the module that `Family.build` gives."""
