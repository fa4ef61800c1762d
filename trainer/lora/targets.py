"""Which layers a LoRA adapts."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainer.errors import BadInput
from trainer.recipe.schema import Lora

_CLIP_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj")
_RANGE = re.compile(r"(.+\.)(\d{1,3})-(\d{1,3})")


def denoiser_targets(denoiser: nn.Module, lora: Lora, presets: Mapping[str, Sequence[str]]) -> list[str]:
    layers = _adaptable(denoiser)
    patterns = presets[lora.targets] if isinstance(lora.targets, str) else lora.targets
    for pattern in () if isinstance(lora.targets, str) else patterns:
        if not _matching(layers, [pattern]):
            raise BadInput(
                f"lora.targets: no layer of this model matches {pattern!r}.",
                f"Its layers have names such as {layers[len(layers) // 2]}.",
            )
    chosen = _matching(layers, patterns)
    if lora.blocks is None:
        return chosen
    prefixes = tuple(f"{name}." for block in lora.blocks for name in _expand_range(block))
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in chosen):
            raise BadInput(
                f"lora.blocks: no targeted layer lies inside {prefix[:-1]}.",
                f"The targeted layers run from {chosen[0]} to {chosen[-1]}.",
            )
    return [name for name in chosen if name.startswith(prefixes)]


def encoder_targets(encoder: nn.Module) -> list[str]:
    return _matching(_adaptable(encoder), _CLIP_ATTENTION)


def _adaptable(module: nn.Module) -> list[str]:
    return [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _matching(layers: list[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in layers if any(fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)]


def _expand_range(block: str) -> list[str]:
    match = _RANGE.fullmatch(block)
    if match is None or int(match[2]) > int(match[3]):
        return [block]
    return [f"{match[1]}{index}" for index in range(int(match[2]), int(match[3]) + 1)]
