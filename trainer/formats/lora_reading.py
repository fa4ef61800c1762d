"""Reading a LoRA, whichever program wrote it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.files import read_text
from trainer.formats.lora_keys import Target, locate, split_key, targets_by_name
from trainer.formats.metadata import ADAPTER_CONFIG, DORA_FOR_COMFY, FAMILY
from trainer.lora.adapter import Adapter, LayerUpdate
from trainer.weights import open_safetensors

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "lora.kohya.safetensors"
_PEFT_FILE, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_LARGEST_CONFIG = 10_000_000
_SAME_BASE = "Use it with the base model that it was trained on."


def lora_file(path: Path) -> Path:
    """`path` is the file itself, or a run's or a checkpoint's folder."""
    if not path.is_dir():
        if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt"):
            raise BadInput(f"{path} is a pickle, which can run code when loaded.", "Use the LoRA's .safetensors file.")
        return path
    for name in (DIFFUSERS_FILE, _PEFT_FILE, KOHYA_FILE):
        if (path / name).is_file():
            return path / name
    raise BadInput(
        f"{path} holds no {DIFFUSERS_FILE}.",
        "Name a LoRA's file, a finished LoRA run, or one of a run's checkpoints/step-N folders.",
    )


def read_lora(path: Path, family: Family) -> Adapter:
    """Uses every key or refuses the file. The tensors are fp32 copies on the CPU."""
    path = lora_file(path)
    entries, metadata = _read_entries(path, family)
    settings, targets = _peft_settings(path, metadata), cache(partial(targets_by_name, family))
    adapter: Adapter = {}
    for stem, entry in entries.items():
        component, name = locate(stem, family)
        if name not in targets(component):
            raise BadInput(f"{path} changes {stem}, which is no layer that takes a LoRA in {family.title}.", _SAME_BASE)
        _check_entry(path, family, stem, entry, targets(component)[name][0])
        rank = len(entry["down"])
        try:
            scale = entry["alpha"].item() / rank if "alpha" in entry else _peft_scale(settings, component, stem, rank)
        except (TypeError, AttributeError, re.error):
            raise _damaged_settings(path) from None
        for target in targets(component)[name]:
            if target.layer in adapter.get(component, {}):
                raise BadInput(f"{path} changes {target.layer} twice, under two names.", "Use the original LoRA file.")
            if update := _update(entry, scale, target):
                adapter.setdefault(component, {})[target.layer] = update
    if not adapter:
        raise BadInput(f"{path} changes no layer.", "Check that it is the right file.")
    return adapter


def _read_entries(path: Path, family: Family) -> tuple[dict[str, dict[str, Tensor]], dict[str, str]]:
    tensors, metadata = open_safetensors(path)
    if metadata.get(FAMILY, family.name) != family.name:
        raise BadInput(f"{path} is a LoRA for {metadata[FAMILY]}, and this model is {family.title}.", _SAME_BASE)
    if DORA_FOR_COMFY in metadata:
        raise BadInput(f"{path} holds DoRA magnitudes rescaled for ComfyUI.", f"Use the run's {DIFFUSERS_FILE}.")
    parts = {key: split_key(key) for key in tensors}
    if unknown := [key for key, part in parts.items() if part is None]:
        raise BadInput(
            f"{path} holds {len(unknown)} tensors that are not part of a LoRA, such as {unknown[0]}.",
            "Use a plain LoRA, LoCon or DoRA; not LoHa, LoKr, an embedding or a whole model.",
        )
    entries: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, part in parts.items():
        assert part is not None
        stem, role = part
        if role in entries[stem]:
            raise BadInput(f"{path} holds more than one adapter for {stem}.", "Save each adapter in its own file.")
        entries[stem][role] = tensors[key].read().to(torch.float32, copy=True)
        if not entries[stem][role].isfinite().all():
            raise BadInput(f"{path} has NaN or infinite values in {key}.", "Use an earlier checkpoint.")
    return entries, metadata


def _check_entry(path: Path, family: Family, stem: str, entry: Mapping[str, Tensor], target: Target) -> None:
    if missing := {"down", "up"} - entry.keys():
        raise BadInput(f"{path} lacks the {min(missing)} matrix of {stem}.", "Download or copy it again.")
    down, up = entry["down"], entry["up"]
    if min(down.ndim, up.ndim) < 2 or not down.numel() or ("alpha" in entry and entry["alpha"].numel() != 1):
        raise BadInput(f"{path} has a malformed entry for {stem}.", "Download or copy it again.")
    outputs, inputs = target.place.fused_rows or target.shape[0], math.prod(target.shape[1:])
    if down[0].numel() != inputs or up.flatten(1).shape != (outputs, len(down)):
        raise BadInput(
            f"{path} was made for another model: its {stem} maps {down[0].numel()} values to {len(up)}, "
            f"and this {family.title} maps {inputs} to {outputs}.",
            _SAME_BASE,
        )
    if (magnitude := entry.get("magnitude")) is not None:
        # kohya's files tell the axis by shape, (outputs, 1) or (1, inputs). peft's are always by output.
        by_input = stem.startswith(("lora_", "lycoris_")) and magnitude.ndim > 1 and len(magnitude) != outputs
        if by_input or magnitude.numel() != outputs:
            raise BadInput(
                f"{path} is a DoRA with a magnitude for each input of {stem}.",
                "Only DoRA with a magnitude for each output can be read.",
            )


def _update(entry: Mapping[str, Tensor], scale: float, target: Target) -> LayerUpdate | None:
    down, up = entry["down"].reshape(-1, *target.shape[1:]), target.place.take(entry["up"].flatten(1)) * scale
    magnitude = target.place.take(entry["magnitude"].flatten()).clone() if "magnitude" in entry else None
    # Zeros pad a rank, and fill a fused layer outside each part's own ranks.
    used = up.any(0) if target.place.rows and (up.any() or magnitude is None) else up.any(0) | down.flatten(1).any(1)
    if not used.any():
        if magnitude is None:
            return None
        used[0] = True
    up = up[:, used].contiguous()
    return LayerUpdate(down[used], up.reshape(*up.shape, *[1] * (down.ndim - 2)), magnitude)


def _peft_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    text = metadata.get(ADAPTER_CONFIG, "{}")
    if path.name == _PEFT_FILE:
        text = read_text(path.with_name(_PEFT_CONFIG), _LARGEST_CONFIG)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise _damaged_settings(path) from None


def _damaged_settings(path: Path) -> BadInput:
    return BadInput(f"The adapter settings of {path} are damaged.", "Download or copy it again.")


def _peft_scale(settings: Mapping[str, Any], component: str, stem: str, rank: int) -> float:
    def setting(name: str) -> Any:
        return settings.get(f"{component}.{name}", settings.get(name))

    if (alpha := setting("lora_alpha")) is None:
        return 1.0
    layer = stem.removeprefix(f"{component}.").removeprefix("base_model.model.")
    patterns = setting("alpha_pattern") or {}
    alpha = next((value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)), alpha)
    return alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
