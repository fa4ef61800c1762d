"""Max-norm regularisation: no layer's update may grow past a Frobenius norm."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer.adapters.adapter import ADAPTER
from trainer.adapters.lokr_layer import KroneckerLayer


@torch.no_grad()
def limit_norms(layers: Iterable[Any], limit: float) -> None:
    """Scales each larger update down to `limit`, with all of its factors shrunk alike. Forms no update whole."""
    measured = [_factors_and_norm(layer) for layer in layers]
    excesses = torch.stack([norm for _, norm in measured]).div_(limit).clamp_(min=1)
    for (factors, _), excess in zip(measured, excesses.unbind(), strict=True):
        shrink = excess ** (-1 / len(factors))
        for factor in factors:
            factor.mul_(shrink)


def _factors_and_norm(layer: Any) -> tuple[list[Tensor], Tensor]:
    if not isinstance(layer, KroneckerLayer):
        up, down = layer.lora_B[ADAPTER].weight, layer.lora_A[ADAPTER].weight
        return [up, down], _product_norm(up, down) * layer.scaling[ADAPTER]
    [term] = layer.lokr
    large = term.down.norm() if term.up is None else _product_norm(term.up, term.down)
    return list(term.parameters()), term.small.norm() * large * term.scale


def _product_norm(up: Tensor, down: Tensor) -> Tensor:
    up, down = up.flatten(1), down.flatten(1)
    # Rounding can take a square of nearly zero below it.
    return ((up.T @ up) * (down @ down.T)).sum().clamp_(min=0).sqrt_()
