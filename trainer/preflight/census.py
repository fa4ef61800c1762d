"""The bytes of each of the denoiser's blocks, counted on the skeleton that the engine would load."""

from dataclasses import dataclass

from trainer.engine.build import Changes, denoiser_layout, modulation_is_frozen, prepare
from trainer.lora.attach import adapted_layers
from trainer.memory import blocks as choose
from trainer.memory.blocks import Block
from trainer.memory.placement import list_cargo
from trainer.memory.settings import Settings
from trainer.memory.streaming import SLOTS, padded_bytes
from trainer.memory.transport import Transport
from trainer.models.model import Model


@dataclass(frozen=True)
class Census:
    """Sizes are by block, with the rest of the model under the empty name."""

    blocks: list[Block]
    frozen: dict[str, int]
    modulation: dict[str, int]
    """The part of `frozen` that precomputing takes off the card."""
    trained: dict[str, int]
    adapted: list[str]
    can_precompute: bool

    def block_bytes(self, name: str, precomputed: bool) -> int:
        return self.frozen[name] - (self.modulation[name] if precomputed else 0)

    def frozen_bytes(self, streamed_blocks: int, precomputed: bool) -> tuple[int, int]:
        """On the device, slots included, and streamed."""
        streamed = [self.block_bytes(name, precomputed) for name in choose.streamed(self.blocks, streamed_blocks)]
        everything = sum(self.block_bytes(name, precomputed) for name in self.frozen)
        return everything - sum(streamed) + min(SLOTS, len(streamed)) * max(streamed, default=0), sum(streamed)


def take_census(model: Model, changes: Changes, settings: Settings) -> Census:
    family = model.family
    skeleton = prepare(model, family.denoiser, changes)
    denoiser, blocks = skeleton.module, family.blocks(skeleton.module)
    modulating = {denoiser.get_submodule(name) for name in family.modulation_layers(denoiser)}
    cargo = list_cargo(
        denoiser, skeleton.sources, blocks, denoiser_layout(family, denoiser, changes, settings), Transport()
    )
    frozen, modulation, trained = (dict.fromkeys(cargo, 0) for _ in range(3))
    for name, items in cargo.items():
        for item in items:
            nbytes = padded_bytes(item.tensor.nbytes)
            (trained if getattr(item.owner, item.attribute).requires_grad else frozen)[name] += nbytes
            modulation[name] += nbytes if item.owner in modulating else 0
    can_precompute = bool(modulating) and modulation_is_frozen(family, denoiser, changes)
    return Census(blocks, frozen, modulation, trained, [name for name, _ in adapted_layers(denoiser)], can_precompute)
