"""Writing a model as one file in its makers' layout, one tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.parts.component import OriginalLayer
from trainer.models.model import Model
from trainer.weights import LazyTensor, Weights, write_safetensors

_Part = tuple[OriginalLayer, LazyTensor]


def save_original_file(
    model: Model, path: Path, changed: Mapping[str, Weights], metadata: Mapping[str, str], trained: Collection[str]
) -> list[str]:
    """`changed` is as for `save_pipeline`. `trained` names the components that the file must hold.

    Returns those that it leaves out, because the makers keep them in files of their own.
    """
    family = model.family
    tensors: dict[str, LazyTensor] = {}
    prefixes = _prefixes(family, trained)
    for component, prefix in prefixes.items():
        weights = {**model.weights_for(component, family.skeleton(component)), **changed.get(component, {})}
        entries: dict[str, list[_Part]] = defaultdict(list)
        for name, tensor in weights.items():
            place = _place(family, component, name, tensor)
            entries[prefix + place.name].append((place, tensor))
        tensors |= {key: _joined(parts, component == family.autoencoder.name) for key, parts in entries.items()}
    tensors |= {marker: LazyTensor.of(torch.empty(0)) for marker in family.files.markers()}
    write_safetensors(path, tensors, metadata)
    return [component for component in family.components if component not in prefixes]


def _prefixes(family: Family, trained: Collection[str]) -> dict[str, str]:
    files = family.files
    first, others = files.denoiser_prefixes[0], files.bundled_prefixes()
    within_denoiser = {component: prefix for component, prefix in others.items() if prefix.startswith(first)}
    if not files.outline() or not set(trained) <= {family.denoiser, *others}:
        raise BadInput(f"{family.title} has no single file that holds all that was trained.", "Give --out a folder.")
    if files.bundles_components or not set(trained) <= {family.denoiser, *within_denoiser}:
        return {family.denoiser: first, **{name: others[name] for name in family.components if name in others}}
    return {family.denoiser: first if within_denoiser else "", **within_denoiser}


def _place(family: Family, component: str, name: str, tensor: LazyTensor) -> OriginalLayer:
    if component == family.denoiser:
        place = family.files.original_tensors(name)[0]
        if len(tensor.shape) == 1 and place.name.endswith(".weight"):
            return replace(place, name=place.name.removesuffix("weight") + family.files.norm_parameter)
        return place
    part = family.part(component)
    if part == family.autoencoder or family.files.keeps_original_names(component):
        return part.original_tensors(family.configs[component], name)[0]
    return OriginalLayer(part.saved_name(name))


def _joined(parts: list[_Part], is_autoencoder: bool) -> LazyTensor:
    parts = sorted(parts, key=lambda part: part[0].rows or ())
    place, first = parts[0]
    shape = (sum(tensor.shape[0] for _, tensor in parts), *first.shape[1:]) if place.rows else first.shape
    if place.transposed:
        shape = shape[::-1]
    if place.flattened:
        shape = (math.prod(shape),)
    if is_autoencoder and len(shape) == 2:  # its makers' attention is made of 1x1 convolutions
        shape = (*shape, 1, 1)
    dtype = reduce(torch.promote_types, (tensor.dtype for _, tensor in parts))
    return LazyTensor(shape, dtype, partial(_read_joined, parts, shape))


def _read_joined(parts: list[_Part], shape: tuple[int, ...]) -> Tensor:
    place, first = parts[0]
    if place.rows:
        return torch.cat([tensor.read() for _, tensor in parts])
    values = place.take(first.read())  # a swap is its own inverse
    if place.transposed:
        values = values.T
    return values.reshape(shape)
