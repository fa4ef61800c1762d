"""Reading a training adapter. Unlike a LoRA that is trained on, it stays in its file until a layer needs it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainer.adapters.frozen import layer_tensors
from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.formats.lora_keys import Target, locate, split_key, targets_by_name
from trainer.formats.lora_reading import peft_scale, peft_settings
from trainer.weights import LazyTensor, Weights

_REMEDY = "Set base.training_adapter to a plain LoRA that was made for this model, or to `none`."


def read_training_adapter(path: Path, tensors: Weights, metadata: Mapping[str, str], family: Family) -> Weights:
    """From a file's tensors, in any spelling that `read_lora` takes. Uses every key, and reads only the alphas."""
    settings, targets = peft_settings(path, metadata), targets_by_name(family, family.denoiser)
    adapter: dict[str, LazyTensor] = {}
    for stem, entry in _entries(path, tensors).items():
        component, name = locate(stem, family)
        if component != family.denoiser or name not in targets:
            raise _refusal(path, f"changes {stem}, which is no layer of the {family.denoiser} of {family.title}")
        _check_entry(path, stem, entry, targets[name][0])
        rank = entry["down"].shape[0]
        if "alpha" in entry:
            scale = entry["alpha"].read().item() / rank
        else:
            scale = peft_scale(path, settings, component, stem, rank)
        for target in targets[name]:
            own = layer_tensors(target.layer, entry["down"], _own_rows(entry["up"], scale, target))
            if own.keys() & adapter.keys():
                raise _refusal(path, f"changes {target.layer} twice, under two names")
            adapter |= own
    if not adapter:
        raise _refusal(path, "changes no layer")
    return adapter


def check_values(path: Path, adapter: Weights) -> None:
    for name, tensor in adapter.items():
        if not tensor.read().float().isfinite().all():
            raise BadInput(f"The training adapter {path} has NaN or infinite values in {name}.", "Download it again.")


def _entries(path: Path, tensors: Weights) -> dict[str, dict[str, LazyTensor]]:
    entries: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        stem, role = split_key(key) or (key, None)
        if role not in ("down", "up", "alpha") or role in entries[stem]:
            raise _refusal(path, f"holds {key}, which is not part of one plain LoRA")
        if role != "alpha" and not tensor.dtype.is_floating_point:
            raise _refusal(path, f"is quantised to integers, as in {key}")
        entries[stem][role] = tensor
    return entries


def _check_entry(path: Path, stem: str, entry: Mapping[str, LazyTensor], target: Target) -> None:
    if missing := {"down", "up"} - entry.keys():
        raise _refusal(path, f"lacks the {min(missing)} matrix of {stem}")
    if len(target.shape) != 2:
        raise _refusal(path, f"changes the convolution {stem}, and may change only linear layers")
    down, up = entry["down"].shape, entry["up"].shape
    if len(down) != 2 or 0 in down or ("alpha" in entry and math.prod(entry["alpha"].shape) != 1):
        raise _refusal(path, f"has a malformed entry for {stem}")
    outputs, inputs = target.place.fused_rows or target.shape[0], target.shape[1]
    if down[1] != inputs or up != (outputs, down[0]):
        raise _refusal(path, f"was made for another model: its {stem} does not map {inputs} values to {outputs}")


def _own_rows(up: LazyTensor, scale: float, target: Target) -> LazyTensor:
    shape, how = (target.shape[0], up.shape[1]), f"{target.place} times {scale}"
    if scale == 1:
        return up.derived(shape, up.dtype, how, target.place.take)

    def scaled(values: Tensor) -> Tensor:
        return target.place.take(values).float() * scale

    return up.derived(shape, torch.float32, how, scaled)


def _refusal(path: Path, problem: str) -> BadInput:
    return BadInput(f"The training adapter {path} {problem}.", _REMEDY)
