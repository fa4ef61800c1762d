"""The LoRA file that diffusers loads, and the way in for every other layout."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.formats.lora_keys import saved_name
from trainer.formats.lora_reading import DIFFUSERS_FILE, KOHYA_FILE, lora_file, read_lora
from trainer.formats.metadata import lora_metadata, still_true
from trainer.lora.adapter import Adapter
from trainer.weights import LazyTensor, write_safetensors

__all__ = ["DIFFUSERS_FILE", "KOHYA_FILE", "lora_file", "lora_metadata", "read_lora", "write_diffusers"]


def write_diffusers(path: Path, adapter: Adapter, family: Family, metadata: Mapping[str, str]) -> None:
    """Writes the file at `path`. It has no alpha, so it means the same to a loader that ignores metadata."""
    tensors = {}
    for component, layers in adapter.items():
        if len({update.magnitude is None for update in layers.values()}) > 1:
            raise BadInput(f"Only some of the {component}'s layers are DoRA, which diffusers cannot load.", "Merge it.")
        for layer, update in layers.items():
            stem = f"{component}.{saved_name(family, component, layer)}"
            tensors[f"{stem}.lora_A.weight"] = update.down
            tensors[f"{stem}.lora_B.weight"] = update.up
            if update.magnitude is not None:
                shape = (1, -1, 1, 1) if update.down.ndim == 4 else (-1,)
                # Without `.weight`, transformers leaves a text encoder's magnitudes unloaded.
                tensors[f"{stem}.lora_magnitude_vector.weight"] = update.magnitude.reshape(shape)
    write_fp32(path, tensors, still_true(metadata))


def write_fp32(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    write_safetensors(path, {name: LazyTensor.of(tensor.float()) for name, tensor in tensors.items()}, metadata)
