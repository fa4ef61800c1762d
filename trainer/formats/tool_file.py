"""The small file of a LoRA that goes straight into ComfyUI, A1111 or Forge."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from trainer.adapters.adapter import Adapter, LayerUpdate, updates_of
from trainer.adapters.low_rank import LowRank
from trainer.adapters.sizes import size_for
from trainer.families.base import Family
from trainer.formats.kohya import kohya_contents
from trainer.formats.lora_files import diffusers_tensors
from trainer.formats.narrowing import narrowed
from trainer.recipe.schema import Lora
from trainer.weights import Weights, write_safetensors


def write_tool_file(
    path: Path,
    adapter: Adapter,
    family: Family,
    metadata: Mapping[str, str],
    dtype: torch.dtype,
    base: Callable[[str], Weights] | None = None,
) -> None:
    """`base` is as for `write_kohya`."""
    tensors, described = tool_file_contents(adapter, family, metadata, base)
    write_safetensors(path, narrowed(tensors, dtype), described)


def tool_file_contents(
    adapter: Adapter, family: Family, metadata: Mapping[str, str], base: Callable[[str], Weights] | None = None
) -> tuple[Weights, dict[str, str]]:
    """kohya's layout fills most of a fused layer's entry with zeros. Where the tools allow it, the parts stay apart."""
    tensors, described = kohya_contents(adapter, family, metadata, base)
    is_plain = all(isinstance(update, LowRank) and update.is_additive for update in updates_of(adapter))
    if is_plain and family.files.tools_read_diffusers_names:
        return diffusers_tensors(adapter, family), described
    return tensors, described


def padding_values(family: Family, lora: Lora) -> int:
    """How many zeros kohya's layout adds to the denoiser's trained values, from shapes alone."""
    if lora.type == "lokr":
        return 0
    denoiser, trained = family.skeleton(family.denoiser), 0
    layers: dict[str, LayerUpdate] = {}
    for name in family.lora_layers(denoiser, lora):
        outputs, inputs, *kernel = denoiser.get_submodule(name).weight.shape  # type: ignore[misc]
        rank = size_for(kernel, lora).rank
        down, up = torch.empty(rank, inputs, *kernel, device="meta"), torch.empty(outputs, rank, device="meta")
        layers[name] = LowRank(down, up)
        trained += down.numel() + up.numel()
    tensors = kohya_contents({family.denoiser: layers}, family, {})[0]
    return sum(math.prod(tensor.shape) for tensor in tensors.values() if tensor.shape) - trained


def is_padded(family: Family, lora: Lora) -> bool:
    """Whether the tools' file has `padding_values` too."""
    return lora.dora or not family.files.tools_read_diffusers_names
