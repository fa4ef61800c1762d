"""Changes to what a run learns, made at a checkpoint, and how epochs are counted across them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any


@dataclass(frozen=True)
class Amendment:
    step: int
    """The last step under the settings before."""
    made: str
    """When, in ISO 8601."""
    changes: list[str]
    before: dict[str, Any]
    after: dict[str, Any]
    """The run's identities."""
    steps_per_epoch: int
    """Before."""


def epochs_after(step: int, steps_per_epoch: int, amendments: Sequence[Amendment]) -> Fraction:
    """How many passes over the pictures `step` steps have made. `steps_per_epoch` is the present one."""
    epochs, counted = Fraction(0), 0
    for amendment in amendments:
        until = min(step, amendment.step)
        epochs, counted = epochs + Fraction(until - counted, amendment.steps_per_epoch), until
    return epochs + Fraction(step - counted, steps_per_epoch)


def epoch_of(step: int, steps_per_epoch: int, amendments: Sequence[Amendment]) -> int:
    """The epoch that a step belongs to. Both count from 1."""
    return math.ceil(epochs_after(step, steps_per_epoch, amendments))


def steps_for(epochs: Fraction, steps_per_epoch: int, amendments: Sequence[Amendment]) -> int:
    """The step at which that many epochs are done, and no earlier than the last amendment."""
    last = max((amendment.step for amendment in amendments), default=0)
    left = max(epochs - epochs_after(last, steps_per_epoch, amendments), Fraction(0))
    return last + math.ceil(left * steps_per_epoch)
