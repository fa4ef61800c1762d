"""The tensors of one .safetensors file in the original layout, seen under diffusers' names."""

import math
from functools import partial
from pathlib import Path

from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.parts.component import OriginalLayer
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.memory.skeleton import stored_tensors
from trainer.models.storage import readable
from trainer.weights import UNQUANTISED, LazyTensor, Scaled, Weights, open_safetensors


def open_checkpoint(path: Path) -> tuple[Weights, dict[str, str]]:
    """Reads the header, and refuses the kinds of storage that cannot be trained on."""
    if path.suffix.lower() == ".gguf":
        raise BadInput(f"{path} is a GGUF file.", UNQUANTISED)
    if path.suffix.lower() not in SAFETENSORS_SUFFIXES:
        raise BadInput(f"{path} is not a .safetensors file.", "Pickles can run code when loaded, and are not read.")
    tensors, metadata = open_safetensors(path)
    return readable(path, tensors, metadata), metadata


def under(tensors: Weights, *prefixes: str) -> Weights:
    """The tensors under the first of the prefixes that has any."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def renamed(stored: Weights, family: Family, component: str) -> Weights:
    """Leaves out what the file lacks, for `Model.weights_for` to report."""
    part = family.part(component)
    if part != family.denoiser_part and not part.is_in_original_layout(stored):
        return stored
    weights = {}
    for name, tensor in stored_tensors(family.skeleton(component)).items():
        if found := next((each for each in _originals(family, component, name) if each.name in stored), None):
            weights[name] = _taken(stored[found.name], found, tuple(tensor.shape))
    return weights


def _originals(family: Family, component: str, name: str) -> list[OriginalLayer]:
    if component != family.denoiser:
        return family.part(component).original_tensors(family.configs[component], name)
    return family.files.original_tensors(name)


def _taken(tensor: LazyTensor, original: OriginalLayer, wanted: tuple[int, ...]) -> LazyTensor:
    """One layer's part of a file's tensor. Scaled values stay beside their scales."""
    if tensor.scaled and not original.transposed:
        values, scales = tensor.scaled.values, tensor.scaled.scales
        return Scaled(_taken(values, original, wanted), _taken(scales, original, wanted[:1])).as_tensor()
    shape = tensor.shape[::-1] if original.transposed else tensor.shape
    if original.rows and shape[0] == original.fused_rows:
        shape = (original.rows[1] - original.rows[0], *shape[1:])
    if shape == (*wanted, 1, 1):  # a 1x1 convolution that diffusers runs as a linear layer
        shape = wanted
    if len(shape) == 5 and shape == (*wanted[:2], 1, *wanted[2:]):  # a video convolution that spans one frame
        shape = wanted
    if original.flattened and shape == (math.prod(wanted),):
        shape = wanted
    return tensor.derived(shape, tensor.dtype, f"{original} as {shape}", partial(_take, original, shape))


def _take(original: OriginalLayer, shape: tuple[int, ...], values: Tensor) -> Tensor:
    values = original.take(values)
    if original.transposed:
        values = values.T.contiguous()
    return values.reshape(shape)
