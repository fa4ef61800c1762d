"""The LoRA file that ComfyUI, A1111 and Forge load."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.adapters.adapter import Adapter, updates_of
from trainer.adapters.lokr import Kronecker
from trainer.adapters.low_rank import LowRank, low_rank
from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.parts.component import OriginalLayer
from trainer.formats import lokr_files
from trainer.formats.lora_keys import flatten, targets_by_name
from trainer.formats.metadata import DORA_FOR_COMFY, still_true
from trainer.weights import LazyTensor, Weights, write_safetensors

_Part = tuple[str, OriginalLayer, LowRank]


def write_kohya(
    path: Path,
    adapter: Adapter,
    family: Family,
    metadata: Mapping[str, str],
    base: Callable[[str], Weights] | None = None,
) -> None:
    """Writes the file at `path`. `base` is the base model's `Model.weights`, which a DoRA needs and a LoRA does not."""
    write_safetensors(path, *kohya_contents(adapter, family, metadata, base))


def kohya_contents(
    adapter: Adapter, family: Family, metadata: Mapping[str, str], base: Callable[[str], Weights] | None = None
) -> tuple[Weights, dict[str, str]]:
    """The file's tensors and metadata."""
    tensors: dict[str, LazyTensor] = {}
    for component, updates in adapter.items():
        products, others = lokr_files.split_off(updates)
        for layer, product in products.items():
            place = _place(family, component, layer)
            stem = f"{_prefix(family, component)}_{flatten(place.name)}"
            stored = lokr_files.comfy_tensors(stem, f"{component}.{layer}", place, product)
            tensors |= {key: LazyTensor.of(tensor) for key, tensor in stored.items()}
        layers = {name: low_rank(update) for name, update in others.items()}
        rank = max((update.rank for update in layers.values()), default=0)
        entries: dict[str, list[_Part]] = defaultdict(list)
        for layer, update in layers.items():
            place = _place(family, component, layer)
            entries[flatten(place.name)].append((layer, place, update))
        dora = any(update.magnitude is not None for update in layers.values())
        siblings = targets_by_name(family, component) if dora else {}
        for name, parts in entries.items():
            stem = f"{_prefix(family, component)}_{name}"
            down, up = _matrices(parts, rank if family.files.kohya_needs_one_rank else 0)
            tensors[f"{stem}.lora_down.weight"], tensors[f"{stem}.lora_up.weight"] = down, up
            tensors[f"{stem}.alpha"] = LazyTensor.of(torch.tensor(float(down.shape[0])))
            if any(update.magnitude is not None for _, _, update in parts):
                weight = partial(_base_weight, base, family, component)
                fused = [(target.layer, target.place) for target in siblings[name]] if parts[0][1].rows else []
                scale = _dora_scale(fused or [parts[0][:2]], layers, weight)
                tensors[f"{stem}.dora_scale"] = LazyTensor.of(scale.reshape(-1, *[1] * (len(down.shape) - 1)))
    rank = max((each.rank or 1 for each in updates_of(adapter) if isinstance(each, LowRank | Kronecker)), default=0)
    described = {**still_true(metadata), "ss_network_dim": str(rank), "ss_network_alpha": str(rank)}
    if any(isinstance(update, Kronecker) for update in updates_of(adapter)):
        described |= lokr_files.LYCORIS_METADATA
    if any(key.endswith(".dora_scale") for key in tensors):
        described[DORA_FOR_COMFY] = "true"
    return tensors, described


def _prefix(family: Family, component: str) -> str:
    if component == family.denoiser:
        return "lora_unet"
    if len(family.encoders) == 1:
        return "lora_te"
    return "lora_te1" if component == "text_encoder" else "lora_te2"


def _place(family: Family, component: str, layer: str) -> OriginalLayer:
    if component == family.denoiser:
        return family.files.kohya_layer(layer)
    return OriginalLayer(family.part(component).saved_name(layer))


def _matrices(parts: list[_Part], least_rank: int) -> tuple[LazyTensor, LazyTensor]:
    """Each part of a fused layer gets ranks of its own, so their sum is exact. They are built when written."""
    parts = sorted(parts, key=lambda part: part[1].rows or ())
    _, place, first = parts[0]
    rank = max(least_rank, sum(update.rank for _, _, update in parts))
    down, up = (rank, *first.down.shape[1:]), (place.fused_rows or len(first.up), rank, *first.up.shape[2:])
    return (
        LazyTensor(down, torch.float32, partial(_joined_down, parts, down)),
        LazyTensor(up, torch.float32, partial(_joined_up, parts, up)),
    )


def _joined_down(parts: list[_Part], shape: tuple[int, ...]) -> Tensor:
    down, stop = torch.zeros(shape), 0
    for _, _, update in parts:
        down[slice(stop, stop := stop + update.rank)] = update.down.detach()
    return down


def _joined_up(parts: list[_Part], shape: tuple[int, ...]) -> Tensor:
    """Untargeted rows stay zero."""
    up, stop = torch.zeros(shape), 0
    for _, place, update in parts:
        ranks = slice(stop, stop := stop + update.rank)
        if place.rows:
            up[slice(*place.rows), ranks] = update.up.detach()
        else:
            up[:, ranks] = place.take(update.up.detach())  # a swap is its own inverse
    return up


def _dora_scale(
    places: list[tuple[str, OriginalLayer]], layers: Mapping[str, LowRank], weight: Callable[[str], Tensor]
) -> Tensor:
    """ComfyUI and Forge divide `dora_scale` by a row's norm before the update, where DoRA takes it after.

    No scale suits both: that would take an update that keeps every row's norm, which is not of low rank.
    """
    scales = []
    for layer, place in sorted(places, key=lambda item: item[1].rows or ()):
        before, update = weight(layer), layers.get(layer)
        scale = before.norm(dim=1)
        if update and update.magnitude is not None:
            down, up, magnitude = (part.detach().float().cpu() for part in (update.down, update.up, update.magnitude))
            scale *= magnitude.flatten() / torch.addmm(before, up.flatten(1), down.flatten(1)).norm(dim=1)
        scales.append(scale if place.rows else place.take(scale))
    return torch.cat(scales)


def _base_weight(base: Callable[[str], Weights] | None, family: Family, component: str, layer: str) -> Tensor:
    if base is None:
        raise BadInput("A DoRA's kohya file is computed from the base model's weights.", "Name the base with --model.")
    stored = base(component)
    for name in family.part(component).spellings(layer):
        if f"{name}.weight" in stored:
            return stored[f"{name}.weight"].read().float().cpu().flatten(1)
    raise BadInput(f"The base model's {component} lacks {layer}.", "Use the model that the DoRA was trained on.")
