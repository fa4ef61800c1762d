"""The many spellings of a LoRA file's keys, and the layers that they mean."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from trainer.families.base import Family
from trainer.formats.original_names import Place, denoiser_place

_ROLES = {
    "down": r"\.lora_A(\.\w+)?\.weight|[._]lora(_linear_layer)?[._]down\.weight",
    "up": r"\.lora_B(\.\w+)?\.weight|[._]lora(_linear_layer)?[._]up\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.dora_scale|\.lora_magnitude_vector(\.\w+){0,2}",
}
_KEY = re.compile("(?P<stem>.+?)(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items()) + ")")
_OWNERS = {
    "text_encoder_2": re.compile(r"(text_encoder_2|lora_te2)_(text_model_)?"),
    "text_encoder": re.compile(r"(text_encoder|lora_te1?)_(text_model_)?"),
}
# Flux has layers that begin with `transformer_blocks`, which is not the prefix `transformer.`.
_DENOISER_PREFIX = re.compile(r"((lora_)?(unet|transformer(?!_blocks))_|lycoris_|diffusion_model_|base_model_model_)*")


@dataclass(frozen=True)
class Target:
    """A layer of the model, and its part of what the file's entry updates."""

    layer: str
    shape: tuple[int, ...]
    place: Place


def split_key(key: str) -> tuple[str, str] | None:
    """The layer as the file spells it, and which of the layer's tensors this is."""
    match = _KEY.fullmatch(key)
    return (match["stem"], next(role for role in _ROLES if match[role])) if match else None


def locate(stem: str, family: Family) -> tuple[str, str]:
    """The component, and the layer's name as `targets_by_name` spells it."""
    flat = flatten(stem).replace("_processor_", "_")
    for component, prefix in _OWNERS.items():
        if match := prefix.match(flat):
            return component, re.sub(r"_to_(q|k|v|out)$", r"_\1_proj", flat[match.end() :])
    return family.denoiser, re.sub(r"_to_out$", "_to_out_0", _DENOISER_PREFIX.sub("", flat, count=1))


def targets_by_name(family: Family, component: str) -> dict[str, list[Target]]:
    """Under diffusers' names and the original ones. Empty for a component that takes no LoRA."""
    if component not in (family.denoiser, *(encoder.name for encoder in family.encoders if encoder.trainable)):
        return {}
    targets = defaultdict(list)
    for layer, module in family.skeleton(component).named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            own = Place(layer.removeprefix("text_model."))
            for place in {own, denoiser_place(family, layer) if component == family.denoiser else own}:
                targets[flatten(place.name)].append(Target(layer, tuple(module.weight.shape), place))
    return dict(targets)


def saved_name(family: Family, component: str, layer: str) -> str:
    """Files keep the `text_model.` that transformers 5 dropped from some of CLIP's names."""
    if component == family.denoiser or layer.startswith(("text_model.", "text_projection")):
        return layer
    return f"text_model.{layer}"


def flatten(name: str) -> str:
    return name.replace(".", "_")
