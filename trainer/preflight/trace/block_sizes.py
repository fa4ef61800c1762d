"""The bytes of each of the denoiser's blocks, counted on the skeleton that the engine would load."""

from dataclasses import dataclass

from torch import nn

from trainer.adapters.attach import adapted_layers
from trainer.devices.transport import Transport
from trainer.engine.build import (
    Changes,
    adapter_allows_precomputing,
    add_training_adapter,
    denoiser_layout,
    modulation_is_frozen,
    prepare,
)
from trainer.memory import blocks as choose
from trainer.memory.blocks import Block
from trainer.memory.eight_bit_layer import eight_bit_layers
from trainer.memory.placement import parameter_slots
from trainer.memory.settings import Settings
from trainer.memory.streaming import SLOTS, padded_bytes
from trainer.models.model import Model


@dataclass(frozen=True)
class BlockSizes:
    """Sizes are by block, with the rest of the model under the empty name."""

    blocks: list[Block]
    frozen: dict[str, int]
    modulation: dict[str, int]
    """The part of `frozen` that precomputing takes off the card."""
    trained: dict[str, int]
    trained_shapes: dict[str, list[tuple[int, ...]]]
    adapted: list[str]
    can_precompute: bool
    has_convolutions: bool
    largest_eight_bit_layer: int
    """In values."""

    def block_bytes(self, name: str, precomputed: bool) -> int:
        return self.frozen[name] - (self.modulation[name] if precomputed else 0)

    def frozen_bytes(self, streamed_blocks: int, precomputed: bool) -> tuple[int, int]:
        """On the device, slots included, and streamed."""
        streamed = [self.block_bytes(name, precomputed) for name in choose.streamed(self.blocks, streamed_blocks)]
        everything = sum(self.block_bytes(name, precomputed) for name in self.frozen)
        return everything - sum(streamed) + min(SLOTS, len(streamed)) * max(streamed, default=0), sum(streamed)


def measure_blocks(model: Model, changes: Changes, settings: Settings) -> BlockSizes:
    family = model.family
    skeleton = prepare(model, family.denoiser, changes)
    add_training_adapter(model, skeleton, changes)
    denoiser, blocks = skeleton.module, family.blocks(skeleton.module)
    modulating = {denoiser.get_submodule(name) for name in family.modulation_layers(denoiser)}
    slots = parameter_slots(
        denoiser, skeleton.sources, blocks, denoiser_layout(family, denoiser, changes, settings), Transport()
    )
    frozen, modulation, trained = (dict.fromkeys(slots, 0) for _ in range(3))
    shapes: dict[str, list[tuple[int, ...]]] = {name: [] for name in slots}
    for name, items in slots.items():
        for item in items:
            nbytes = padded_bytes(item.tensor.nbytes)
            if getattr(item.owner, item.attribute).requires_grad:
                trained[name] += nbytes
                shapes[name].append(item.tensor.shape)
            else:
                frozen[name] += nbytes
            if item.owner in modulating:
                modulation[name] += nbytes
    can_precompute = bool(modulating) and modulation_is_frozen(family, denoiser, changes)
    can_precompute &= adapter_allows_precomputing(model, denoiser, changes)
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in denoiser.modules())
    return BlockSizes(
        blocks,
        frozen,
        modulation,
        trained,
        shapes,
        [name for name, _ in adapted_layers(denoiser)],
        can_precompute,
        has_convolutions,
        max((layer.in_features * layer.out_features for layer in eight_bit_layers(denoiser)), default=0),
    )
