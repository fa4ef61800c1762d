"""Writing a base model with what was trained in it, one tensor at a time."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.adapters.adapter import Adapter, LayerUpdate
from trainer.models.model import Model
from trainer.models.saving import save_pipeline
from trainer.weights import LazyTensor, Weights, is_fp8


def merged_weights(model: Model, adapter: Adapter, strength: float = 1.0) -> dict[str, dict[str, LazyTensor]]:
    """The changed ones. Each moves `strength` of the way from the base's to the adapted one, and keeps its type."""
    changed: dict[str, dict[str, LazyTensor]] = {component: {} for component in adapter}
    for component, layers in adapter.items():
        weights = model.weights_for(component, model.family.skeleton(component))
        for layer, update in layers.items():
            weight = weights[f"{layer}.weight"]
            changed[component][f"{layer}.weight"] = replace(weight, read=partial(_merged, weight, update, strength))
    return changed


def save_merged(model: Model, adapter: Adapter, folder: Path, strength: float = 1.0) -> None:
    model = without_fp8(model)
    save_pipeline(model, folder, merged_weights(model, adapter, strength))


def without_fp8(model: Model) -> Model:
    """fp8 would round an update away, and stock pipelines cannot compute in it. bf16 holds each value exactly."""

    def weights(component: str) -> Weights:
        return {name: _widened(tensor) for name, tensor in model.weights(component).items()}

    return replace(model, weights=weights)


def _widened(tensor: LazyTensor) -> LazyTensor:
    if not is_fp8(tensor.dtype):
        return tensor
    return LazyTensor(tensor.shape, torch.bfloat16, lambda: tensor.read().to(torch.bfloat16))


def _merged(weight: LazyTensor, update: LayerUpdate, strength: float) -> Tensor:
    before = weight.read().float().flatten(1)
    after = update.applied_to(before)
    return after.lerp_(before, 1 - strength).reshape(weight.shape).to(weight.dtype)
