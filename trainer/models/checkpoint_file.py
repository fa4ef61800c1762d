"""The tensors of one .safetensors file in the original layout, seen under diffusers' names."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.formats.original_names import Place, denoiser_place, open_clip_place, vae_name
from trainer.weights import LazyTensor, Weights, commonest_dtype, open_safetensors

_SCALES = (".scale_weight", ".weight_scale")
_UNQUANTISED = "Use the model's fp32, fp16, bf16 or fp8 .safetensors file. memory.quantize does any quantising."
_SCALED_DTYPE = torch.bfloat16


def open_checkpoint(path: Path) -> tuple[Weights, dict[str, str]]:
    """Reads the header, and refuses the kinds of storage that cannot be trained on."""
    if path.suffix.lower() == ".gguf":
        raise BadInput(f"{path} is a GGUF file.", _UNQUANTISED)
    if path.suffix.lower() not in SAFETENSORS_SUFFIXES:
        raise BadInput(f"{path} is not a .safetensors file.", "Pickles can run code when loaded, and are not read.")
    tensors, metadata = open_safetensors(path)
    if any(".quant_state" in name for name in tensors):
        raise BadInput(f"{path} is quantised to NF4 or FP4.", _UNQUANTISED)
    for name, tensor in tensors.items():
        if name.endswith(("weight", "qdata")) and not tensor.dtype.is_floating_point:
            raise BadInput(f"{path} is quantised to integers, as in {name}.", _UNQUANTISED)
        if name.endswith("weight_scale_inv") or (name.endswith(_SCALES) and not _scales_rows(tensors, name)):
            raise BadInput(f"{path} is fp8 with a scale for each block, as in {name}.", _UNQUANTISED)
    return tensors, metadata


def under(tensors: Weights, *prefixes: str) -> Weights:
    """The tensors under the first of the prefixes that has any."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def read_dtype(stored: Weights) -> torch.dtype:
    """The type in which most of these values are read."""
    return _SCALED_DTYPE if any(name.endswith(_SCALES) for name in stored) else commonest_dtype(stored.values())


def renamed(stored: Weights, family: Family, component: str) -> Weights:
    """Leaves out what the file lacks, for `Model.weights_for` to report."""
    original = component == family.denoiser or "decoder.mid.block_1.conv1.weight" in stored
    open_clip = "token_embedding.weight" in stored
    if not (original or open_clip):
        return {name: _lazy(stored, Place(name), tensor.shape) for name, tensor in stored.items()}
    weights = {}
    for name, parameter in family.skeleton(component).named_parameters():
        config = family.configs[component]
        places = [open_clip_place(config, name), Place(name)] if open_clip else _places(family, component, name)
        if place := next((place for place in places if place.name in stored), None):
            weights[name] = _lazy(stored, place, tuple(parameter.shape))
    return weights


def _places(family: Family, component: str, parameter: str) -> list[Place]:
    layer, kind = parameter.rsplit(".", 1)
    place = Place(vae_name(family.configs["vae"], layer)) if component == "vae" else denoiser_place(family, layer)
    # Flux calls its norms' weights `scale`, and some programs save them as `weight` again.
    kinds = ("weight", "scale") if kind == "weight" else (kind,)
    return [Place(f"{place.name}.{kind}", place.rows, place.fused_rows, place.swapped) for kind in kinds]


def _lazy(stored: Weights, place: Place, wanted: tuple[int, ...]) -> LazyTensor:
    tensor, layer = stored[place.name], place.name.removesuffix(".weight")
    scale = next((stored[layer + ending] for ending in _SCALES if layer + ending in stored), None)
    shape = tensor.shape[::-1] if place.name == "text_projection" else tensor.shape
    if place.rows and shape[0] == place.fused_rows:
        shape = (place.rows[1] - place.rows[0], *shape[1:])
    if shape == (*wanted, 1, 1):  # a 1x1 convolution that diffusers runs as a linear layer
        shape = wanted
    return LazyTensor(shape, _SCALED_DTYPE if scale else tensor.dtype, partial(_read, tensor, scale, place, shape))


def _read(tensor: LazyTensor, scale: LazyTensor | None, place: Place, shape: tuple[int, ...]) -> Tensor:
    values = place.take(tensor.read())
    if place.name == "text_projection":
        values = values.T.contiguous()
    if scale:
        factors = place.take(scale.read().float().reshape(-1).expand(tensor.shape[0]))
        values = (values.float().reshape(len(factors), -1) * factors[:, None]).to(_SCALED_DTYPE)
    return values.reshape(shape)


def _scales_rows(tensors: Weights, name: str) -> bool:
    weight = tensors.get(f"{name.rsplit('.', 1)[0]}.weight")
    return weight is not None and tensors[name].shape in ((), (1,), (1, 1), weight.shape[:1], (*weight.shape[:1], 1))
