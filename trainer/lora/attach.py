"""Putting an adapter on a skeleton, and reading it back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import BadInput
from trainer.lora.adapter import ADAPTER, LayerUpdate
from trainer.memory.transport import Transport
from trainer.recipe.schema import Lora
from trainer.seeds import derive_seed
from trainer.weights import LazyTensor


def attach(
    module: nn.Module,
    targets: Sequence[str],
    lora: Lora,
    sources: dict[Tensor, LazyTensor],
    seed: int,
    start: Mapping[str, LayerUpdate],
) -> None:
    """Adapts `targets` and the layers of `start`, and adds the new parameters' first values to `sources`."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import Linear

    from trainer.lora.layer import LeanLinear

    check_start(start, lora)
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        init_lora_weights=False,
        # One exact pattern: peft reads a list as endings, which would also take `proj_out` in every block.
        target_modules="|".join(map(re.escape, dict.fromkeys([*targets, *start]))),
    )
    with torch.device("meta"):
        inject_adapter_in_model(config, module, ADAPTER)
    for name, layer in adapted_layers(module):
        if isinstance(layer, Linear):
            layer.__class__ = LeanLinear
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        given = start.get(name)
        readers = {
            down: partial(_first_down, down.shape, derive_seed(seed, name), given),
            up: partial(_first_up, up.shape, lora.scale, given),
        }
        if lora.dora:
            magnitude = layer.lora_magnitude_vector[ADAPTER].weight
            readers[magnitude] = partial(_first_magnitude, magnitude.shape, sources[layer.base_layer.weight], given)
        for parameter, read in readers.items():
            sources[parameter.requires_grad_()] = LazyTensor(tuple(parameter.shape), torch.float32, read)


def check_start(start: Mapping[str, LayerUpdate], lora: Lora) -> None:
    for update in start.values():
        if update.rank > lora.rank:
            raise BadInput(f"lora.init has rank {update.rank}.", f"Set lora.rank to {update.rank} or more.")
        if update.magnitude is not None and not lora.dora:
            raise BadInput("lora.init is a DoRA.", "Set lora.dora to true.")


def adapted_layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in module.named_modules() if hasattr(layer, "lora_A"))


def current_updates(module: nn.Module, transport: Transport) -> dict[str, LayerUpdate]:
    """A copy on the host."""

    def copy(layers: Any) -> Any:
        return transport.to_host(layers[ADAPTER].weight.detach()) if ADAPTER in layers else None

    return {
        name: LayerUpdate(
            copy(layer.lora_A), copy(layer.lora_B).mul_(layer.scaling[ADAPTER]), copy(layer.lora_magnitude_vector)
        )
        for name, layer in adapted_layers(module)
    }


def set_dropout(module: nn.Module, active: bool) -> None:
    for _, layer in adapted_layers(module):
        layer.lora_dropout.train(active)


def _first_down(shape: torch.Size, seed: int, given: LayerUpdate | None) -> Tensor:
    """peft's and kohya's default, Kaiming uniform, from the layer's own seed."""
    bound = shape[1:].numel() ** -0.5
    down = torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    if given is not None:
        down[: given.rank] = given.down.reshape(given.rank, *shape[1:])
    return down


def _first_up(shape: torch.Size, scale: float, given: LayerUpdate | None) -> Tensor:
    up = torch.zeros(shape)
    if given is not None:
        up[:, : given.rank] = given.up.reshape(shape[0], given.rank, *shape[2:]) / scale
    return up


def _first_magnitude(shape: torch.Size, base: LazyTensor, given: LayerUpdate | None) -> Tensor:
    if given is not None and given.magnitude is not None:
        return given.magnitude.reshape(shape)
    weight = base.read().flatten(1).float()
    if given is not None:
        weight = weight + given.up.flatten(1) @ given.down.flatten(1)
    return weight.norm(dim=1).reshape(shape)
