"""The LoRA file that ComfyUI, A1111 and Forge load."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.formats.lora_files import write_fp32
from trainer.formats.lora_keys import flatten, saved_name, targets_by_name
from trainer.formats.metadata import DORA_FOR_COMFY, still_true
from trainer.formats.original_names import Place, denoiser_place
from trainer.lora.adapter import Adapter, LayerUpdate
from trainer.weights import Weights

_Part = tuple[str, Place, LayerUpdate]


def write_kohya(
    path: Path,
    adapter: Adapter,
    family: Family,
    metadata: Mapping[str, str],
    base: Callable[[str], Weights] | None = None,
) -> None:
    """Writes the file at `path`. `base` is the base model's `Model.weights`, which a DoRA needs and a LoRA does not."""
    tensors: dict[str, Tensor] = {}
    for component, layers in adapter.items():
        rank = max((update.rank for update in layers.values()), default=0)
        entries: dict[str, list[_Part]] = defaultdict(list)
        for layer, update in layers.items():
            place = _place(family, component, layer)
            entries[flatten(place.name)].append((layer, place, update))
        dora = any(update.magnitude is not None for update in layers.values())
        siblings = targets_by_name(family, component) if dora else {}
        for name, parts in entries.items():
            stem = f"{_prefix(family, component)}_{name}"
            # diffusers scales wrongly where a UNet's alphas differ, so there every layer has one rank.
            down, up = _matrices(parts, 0 if family.name == "flux" else rank)
            tensors[f"{stem}.lora_down.weight"], tensors[f"{stem}.lora_up.weight"] = down, up
            tensors[f"{stem}.alpha"] = torch.tensor(float(len(down)))
            if any(update.magnitude is not None for _, _, update in parts):
                weight = partial(_base_weight, base, family, component)
                fused = [(target.layer, target.place) for target in siblings[name]] if parts[0][1].rows else []
                scale = _dora_scale(fused or [parts[0][:2]], layers, weight)
                tensors[f"{stem}.dora_scale"] = scale.reshape(-1, *[1] * (down.ndim - 1))
    rank = max((update.rank for layers in adapter.values() for update in layers.values()), default=0)
    described = {**still_true(metadata), "ss_network_dim": str(rank), "ss_network_alpha": str(rank)}
    if any(key.endswith(".dora_scale") for key in tensors):
        described[DORA_FOR_COMFY] = "true"
    write_fp32(path, tensors, described)


def _prefix(family: Family, component: str) -> str:
    if component == family.denoiser:
        return "lora_unet"
    if len(family.encoders) == 1:
        return "lora_te"
    return "lora_te1" if component == "text_encoder" else "lora_te2"


def _place(family: Family, component: str, layer: str) -> Place:
    """kohya's trainer runs SD 1.x and 2.x under diffusers' names, and SDXL and Flux under their makers'."""
    if component == family.denoiser and family.name != "sd":
        return denoiser_place(family, layer)
    return Place(saved_name(family, component, layer))


def _matrices(parts: list[_Part], least_rank: int) -> tuple[Tensor, Tensor]:
    """Each part of a fused layer gets ranks of its own, so their sum is exact. Untargeted rows stay zero."""
    parts = sorted(parts, key=lambda part: part[1].rows or ())
    _, place, first = parts[0]
    rank = max(least_rank, sum(update.rank for _, _, update in parts))
    down = torch.zeros(rank, *first.down.shape[1:])
    up = torch.zeros(place.fused_rows or len(first.up), rank, *first.up.shape[2:])
    stop = 0
    for _, place, update in parts:
        ranks = slice(stop, stop := stop + update.rank)
        down[ranks] = update.down.detach()
        if place.rows:
            up[slice(*place.rows), ranks] = update.up.detach()
        else:
            up[:, ranks] = place.take(update.up.detach())  # a swap is its own inverse
    return down, up


def _dora_scale(
    places: list[tuple[str, Place]], layers: Mapping[str, LayerUpdate], weight: Callable[[str], Tensor]
) -> Tensor:
    """ComfyUI and Forge divide `dora_scale` by a row's norm before the update, where DoRA takes it after."""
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
    for name in (saved_name(family, component, layer), layer.removeprefix("text_model.")):
        if f"{name}.weight" in stored:
            return stored[f"{name}.weight"].read().float().cpu().flatten(1)
    raise BadInput(f"The base model's {component} lacks {layer}.", "Use the model that the DoRA was trained on.")
