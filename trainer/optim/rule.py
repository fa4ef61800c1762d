"""What the updater asks of an optimizer that can take one weight at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trainer.optim.flat_parameters import FlatParameter

Change = Callable[[Tensor], None]
"""Updates, in place, the fp32 values of one span of a flat parameter."""


@dataclass(frozen=True)
class Update:
    rate: float
    weight_decay: float
    gradient_factor: float
    """For the limit on the norm, and to undo the scaling of the loss."""
    count: int
    """This update's number, from 1."""


class Rule(Protocol):
    def changes(self, flat: FlatParameter, gradient: Tensor, update: Update) -> Iterator[tuple[slice, Change]]:
        """Spans that cover the flat, each small enough to be held in fp32."""
