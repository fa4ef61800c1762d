"""The LoRA file that diffusers loads, and the way in for every other layout."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainer.adapters.adapter import Adapter
from trainer.adapters.low_rank import low_rank
from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.formats import lokr_files
from trainer.formats.lora_reading import lora_file, read_lora
from trainer.formats.metadata import lora_metadata, still_true
from trainer.run_files import DIFFUSERS_FILE, KOHYA_FILE
from trainer.weights import LazyTensor, write_safetensors

__all__ = ["DIFFUSERS_FILE", "KOHYA_FILE", "lora_file", "lora_metadata", "read_lora", "write_diffusers"]


def write_diffusers(path: Path, adapter: Adapter, family: Family, metadata: Mapping[str, str]) -> None:
    """Writes the file at `path`. It has no alpha, so it means the same to a loader that ignores metadata."""
    tensors = diffusers_tensors(adapter, family)
    write_safetensors(path, tensors, still_true(metadata) | lokr_files.diffusers_metadata(adapter, family))


def diffusers_tensors(adapter: Adapter, family: Family) -> dict[str, LazyTensor]:
    tensors: dict[str, Tensor] = {}
    for component, layers in adapter.items():
        if len({update.is_additive for update in layers.values()}) > 1:
            raise BadInput(f"Only some of the {component}'s layers are DoRA, which diffusers cannot load.", "Merge it.")
        products, others = lokr_files.split_off(layers)
        for layer, product in products.items():
            tensors |= lokr_files.diffusers_tensors(f"{component}.{family.part(component).saved_name(layer)}", product)
        for layer, update in zip(others, map(low_rank, others.values()), strict=True):
            stem = f"{component}.{family.part(component).saved_name(layer)}"
            tensors[f"{stem}.lora_A.weight"] = update.down
            tensors[f"{stem}.lora_B.weight"] = update.up
            if update.magnitude is not None:
                shape = (1, -1, 1, 1) if update.down.ndim == 4 else (-1,)
                # Without `.weight`, transformers leaves a text encoder's magnitudes unloaded.
                tensors[f"{stem}.lora_magnitude_vector.weight"] = update.magnitude.reshape(shape)
    return {name: LazyTensor.of(tensor.float()) for name, tensor in tensors.items()}
