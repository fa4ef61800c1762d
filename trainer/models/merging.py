"""Writing a base model with what was trained in it, one tensor at a time."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.lora.adapter import Adapter, LayerUpdate
from trainer.models.model import Model
from trainer.models.saving import save_pipeline
from trainer.weights import LazyTensor, Weights, open_safetensors


def save_merged(model: Model, adapter: Adapter, folder: Path, strength: float = 1.0) -> None:
    """Each weight moves `strength` of the way from the base's to the adapted one, and keeps its type."""
    model = without_fp8(model)
    changed: dict[str, dict[str, LazyTensor]] = {component: {} for component in adapter}
    for component, layers in adapter.items():
        weights = model.weights_for(component, model.family.skeleton(component))
        for layer, update in layers.items():
            weight = weights[f"{layer}.weight"]
            changed[component][f"{layer}.weight"] = replace(weight, read=partial(_merged, weight, update, strength))
    save_pipeline(model, folder, changed)


def save_trained(model: Model, path: Path, folder: Path) -> None:
    """`path` holds a `method: full` checkpoint's tensors, as `component.parameter`."""
    family = model.family
    shapes = {
        f"{component}.{name}": tuple(parameter.shape)
        for component in family.components
        for name, parameter in family.skeleton(component).named_parameters()
    }
    changed: dict[str, dict[str, LazyTensor]] = {}
    for key, tensor in open_safetensors(path)[0].items():
        if shapes.get(key) != tensor.shape:
            raise BadInput(f"{key} in {path} does not fit {model.name}.", "Use the model that the run started from.")
        component, name = key.split(".", 1)
        changed.setdefault(component, {})[name] = tensor
    save_pipeline(without_fp8(model), folder, changed)


def without_fp8(model: Model) -> Model:
    """fp8 would round an update away, and stock pipelines cannot compute in it. bf16 holds each value exactly."""

    def weights(component: str) -> Weights:
        return {name: _widened(tensor) for name, tensor in model.weights(component).items()}

    return replace(model, weights=weights)


def _widened(tensor: LazyTensor) -> LazyTensor:
    if tensor.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return tensor
    return LazyTensor(tensor.shape, torch.bfloat16, lambda: tensor.read().to(torch.bfloat16))


def _merged(weight: LazyTensor, update: LayerUpdate, strength: float) -> Tensor:
    before = weight.read().float().flatten(1)
    after = torch.addmm(before, update.up.flatten(1), update.down.flatten(1))
    if update.magnitude is not None:
        after *= update.magnitude.reshape(-1, 1) / after.norm(dim=1, keepdim=True)
    return after.lerp_(before, 1 - strength).reshape(weight.shape).to(weight.dtype)
