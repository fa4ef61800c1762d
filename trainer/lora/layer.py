"""peft's LoRA layer, with a forward pass that works in the activations' own type."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor

from trainer.lora.adapter import ADAPTER


class LeanLinear(Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, dropout = self.base_layer, self.lora_dropout[ADAPTER]
        down, up, scale = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight, self.scaling[ADAPTER]
        if dropout.training and isinstance(dropout, torch.nn.Dropout):
            output = base(x) + (dropout(x) @ down.to(x.dtype).T) @ (up * scale).to(x.dtype).T
        else:
            output = base.updated(x, down, up, scale)
        if not self.use_dora[ADAPTER]:
            return output
        norms = _row_norms(base.dense_weight(x.dtype), down, up * scale)
        change = (self.lora_magnitude_vector[ADAPTER].weight / norms - 1).to(x.dtype)
        return torch.addcmul(output, change, output if base.bias is None else output - base.bias)


@torch.no_grad()
def _row_norms(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Of `weight + up @ down`, without forming it. DoRA treats them as constants."""
    own = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    across = (weight @ down.to(weight.dtype).T).float()
    return (own + (up * (2 * across + up @ (down @ down.T))).sum(1)).sqrt()
