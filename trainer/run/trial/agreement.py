"""Whether two passes over the same rows computed the same thing."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

_LEEWAY = 0.02
"""The share of a gradient by which it may differ, beyond what rounding explains."""
_LOSS_LEEWAY = 0.005
_ROUNDINGS = 3
_NEGLIGIBLE = 1e-4
_LEAST_COSINE = 0.9


@dataclass(frozen=True)
class PassResult:
    loss: float
    gradients: dict[str, Tensor]
    """By parameter: an even sample of its values, on the host."""

    @property
    def is_finite(self) -> bool:
        return all(bool(each.isfinite().all()) for each in (torch.tensor(self.loss), *self.gradients.values()))


def disagreement(found: PassResult, plain: PassResult, rounded: PassResult) -> str | None:
    """What is wrong with `found`, if anything.

    `rounded` is a plain pass whose inputs were off by one rounding. It shows how much each gradient of this model moves
    in this precision for no fault at all. Each parameter is judged by itself, so that no block can hide among the rest.
    """
    if not found.is_finite:
        return "its results were not finite"
    loss_error = abs(found.loss - plain.loss)
    if loss_error > _ROUNDINGS * abs(rounded.loss - plain.loss) + _LOSS_LEEWAY * abs(plain.loss):
        return f"its loss was {found.loss:.4g}, and the plain path's {plain.loss:.4g}"
    if missing := plain.gradients.keys() - found.gradients.keys():
        return f"it gave no gradient for {min(missing)}"
    negligible = _NEGLIGIBLE * statistics.median(float(each.norm()) for each in plain.gradients.values())
    for name, expected in plain.gradients.items():
        size = max(float(expected.norm()), negligible, 1e-30)
        error, noise = found.gradients[name] - expected, float((rounded.gradients[name] - expected).norm()) / size
        overall, along = float(error.norm()) / size, abs(float(error @ expected)) / size**2
        # Rounding errors point every way. One along the gradient, as from a wrong factor, stands out sooner.
        if overall > _ROUNDINGS * noise + _LEEWAY or along > noise + _LEEWAY:
            return f"the gradient of {name} was off by {overall:.0%}"
    return None


def loss_of_direction(found: PassResult, plain: PassResult) -> str | None:
    """For arithmetic that is meant to be coarse: whether it is too coarse for this model."""
    if not found.is_finite:
        return "its results were not finite"
    ours, theirs = (torch.cat([each.gradients[name] for name in plain.gradients]).double() for each in (found, plain))
    if (product := float(ours @ theirs)) < _LEAST_COSINE * (sizes := float(ours.norm() * theirs.norm())):
        return f"its gradient's cosine with the plain path's was only {product / sizes:.2f}"
    return None
