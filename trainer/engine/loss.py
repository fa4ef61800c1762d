"""How much a wrong prediction counts."""

from torch import Tensor

from trainer.objectives import Level, Objective
from trainer.recipe.schema import Train

_WITH_A_THRESHOLD = ("huber", "smooth_l1")


def penalty(error: Tensor, loss: str, threshold: Tensor | None) -> Tensor:
    """For each value of a batch's `error`. `threshold` has each row's `huber_threshold`."""
    if loss == "l2":
        return error.square()
    if loss == "l1":
        return error.abs()
    assert threshold is not None
    threshold = threshold.view(-1, 1, 1, 1)
    smooth = 2 * (error.hypot(threshold) - threshold)
    return smooth * threshold if loss == "huber" else smooth


def huber_threshold(train: Train, objective: Objective, level: Level) -> float | None:
    """The error at which the loss turns from a square into a straight line. None for a loss that never does."""
    if train.loss not in _WITH_A_THRESHOLD:
        return None
    schedule = train.huber_schedule or objective.huber_schedule
    if schedule == "constant":
        return train.huber_scale * train.huber_c
    if schedule == "exponential":
        return train.huber_scale * train.huber_c ** objective.position(level)
    signal_share = level.signal / (level.signal + level.noise)
    return train.huber_c + (1 - train.huber_c) * signal_share**2
