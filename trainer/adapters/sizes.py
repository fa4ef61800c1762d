"""The rank and scale that a recipe gives a layer, and the random values that its matrices start from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.recipe.schema import Lora


@dataclass(frozen=True)
class Size:
    rank: int
    scale: float
    key: str
    """The recipe's key that the rank is from."""

    def check_start(self, rank: int) -> None:
        if rank > self.rank:
            raise BadInput(f"lora.init has rank {rank}.", f"Set {self.key} to {rank} or more.")


def size_for(kernel: Sequence[int], lora: Lora) -> Size:
    """`kernel` is empty for a linear layer. As in kohya, a 1x1 convolution counts as one."""
    if lora.conv_rank and math.prod(kernel) > 1:
        return Size(lora.conv_rank, (lora.conv_alpha or lora.conv_rank) / lora.conv_rank, "lora.conv_rank")
    return Size(lora.rank, lora.scale, "lora.rank")


def kaiming_uniform(shape: torch.Size, seed: int) -> Tensor:
    """peft's, kohya's and LyCORIS's default."""
    bound = shape[1:].numel() ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
