"""Building each network: a skeleton, then every change to it, and only then its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from trainer.families.base import Family
from trainer.families.text import TextEncoder
from trainer.lora.adapter import Adapter
from trainer.lora.attach import adapted_layers, attach
from trainer.lora.targets import denoiser_targets, encoder_targets
from trainer.memory import blocks as choose
from trainer.memory.checkpointing import Checkpointing
from trainer.memory.compiling import compile_blocks
from trainer.memory.modulation import Modulation
from trainer.memory.offload import InputStore
from trainer.memory.placement import Layout, Placed, place
from trainer.memory.settings import DTYPES, Settings
from trainer.memory.sharding import Sharder
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.recipe.schema import Lora, Recipe
from trainer.seeds import derive_seed
from trainer.weights import LazyTensor


@dataclass(frozen=True)
class Changes:
    """What is done to the base model: trained by `method`, or, with none, given the `start` adapter as it is."""

    method: str | None = None
    text_encoder: bool = False
    lora: Lora = field(default_factory=Lora)
    start: Adapter = field(default_factory=dict)
    seed: int = 0

    @classmethod
    def of(cls, recipe: Recipe, start: Adapter | None = None) -> "Changes":
        return cls(recipe.method, recipe.train.text_encoder, recipe.lora, start or {}, recipe.seed)

    def trains(self, encoder: TextEncoder) -> bool:
        return self.text_encoder and encoder.trainable


@dataclass(frozen=True)
class Skeleton:
    module: nn.Module
    sources: dict[Tensor, LazyTensor]


def prepare(model: Model, component: str, changes: Changes) -> Skeleton:
    family = model.family
    module = family.skeleton(component)
    stored = model.weights_for(component, module)
    sources: dict[Tensor, LazyTensor] = {parameter: stored[name] for name, parameter in module.named_parameters()}
    is_denoiser = component == family.denoiser
    trained = changes.method and (
        is_denoiser or any(e.name == component and changes.trains(e) for e in family.encoders)
    )
    start, seed = changes.start.get(component, {}), derive_seed(changes.seed, component)
    if is_denoiser:
        family.tune(module)
    if trained and changes.method == "full":
        module.requires_grad_()
    elif trained:
        lora = changes.lora
        targets = denoiser_targets(module, lora, family.lora_presets) if is_denoiser else encoder_targets(module)
        attach(module, targets, lora, sources, seed, start)
    elif start:
        updates = start.values()
        fixed = Lora(rank=1, dora=any(update.magnitude is not None for update in updates))
        attach(module, [], fixed.but(rank=max(update.rank for update in updates)), sources, seed, start)
    return Skeleton(module.eval(), sources)


def modulation_is_frozen(family: Family, denoiser: nn.Module, changes: Changes) -> bool:
    """Whether no gradient flows to what scales and gates the blocks, and no adapter changes it."""
    layers = family.modulation_layers(denoiser)
    if not layers:
        return True
    adapted = (name for name, _ in adapted_layers(denoiser))
    touched = any(name in layers or name.startswith(family.modulation_sources) for name in adapted)
    return not (touched or changes.text_encoder or changes.method == "full")


def denoiser_layout(family: Family, denoiser: nn.Module, changes: Changes, settings: Settings) -> Layout:
    return Layout(
        settings.dtype,
        _trained_dtype(changes, settings),
        settings.compact_weights,
        settings.quantize,
        # Precomputing these reads them unquantised, and must not change the result.
        never_quantised=frozenset(family.modulation_layers(denoiser)),
        streamed=frozenset(choose.streamed(family.blocks(denoiser), settings.streamed_blocks)),
        from_disk=settings.stream_from == "disk",
    )


def load_denoiser(
    model: Model,
    changes: Changes,
    settings: Settings,
    transport: Transport,
    block_places: Mapping[str, Transport | None] | None = None,
) -> tuple[Placed, Modulation | None]:
    """`block_places` overrides the settings' streaming: a block goes to the card given, or with None is streamed."""
    family = model.family
    skeleton = prepare(model, family.denoiser, changes)
    denoiser, blocks = skeleton.module, family.blocks(skeleton.module)
    layout = denoiser_layout(family, denoiser, changes, settings)
    if block_places is not None:
        streamed = frozenset(name for name, card in block_places.items() if card is None)
        elsewhere = {name: card for name, card in block_places.items() if card not in (None, transport)}
        layout = replace(layout, streamed=streamed, elsewhere=elsewhere)
    modulation = None
    if settings.precompute_modulation:
        layers = family.modulation_layers(denoiser)
        modulation = Modulation(denoiser, layers, skeleton.sources, settings.dtype)
        for block, card in layout.elsewhere.items():
            modulation.elsewhere |= {name: card for name in layers if name.startswith(f"{block}.")}
    if settings.shard:
        sharder = Sharder(transport.device, adapters_only=changes.method == "lora")
        placed = place(denoiser, skeleton.sources, blocks, layout, transport, sharder.shard_block)
        sharder.finish(denoiser)
    else:
        placed = place(denoiser, skeleton.sources, blocks, layout, transport)
    set_checkpointing(family, placed, changes, settings, transport)
    if settings.compile:
        compile_blocks(placed.runners.values())
    return placed, modulation


def set_checkpointing(
    family: Family, placed: Placed, changes: Changes, settings: Settings, transport: Transport
) -> None:
    chosen = choose.checkpointed(family.blocks(placed.module), settings.checkpointing)
    skip_tails = modulation_is_frozen(family, placed.module, changes) and not changes.lora.dora
    for name, runner in placed.runners.items():
        store = InputStore(transport) if settings.offload_activations else None
        how = Checkpointing(transport.device, settings.keep_attention, skip_tails, changes.lora.dropout > 0, store)
        runner.checkpointing = how if name in chosen else None


def load_encoder(
    model: Model, encoder: TextEncoder, changes: Changes, settings: Settings, transport: Transport
) -> nn.Module:
    skeleton = prepare(model, encoder.name, changes)
    blocks = encoder.blocks(skeleton.module)
    streams = settings.stream_text_encoder and not changes.trains(encoder)
    layout = Layout(
        encoder_dtype(model.family, encoder, settings),
        _trained_dtype(changes, settings),
        compact=settings.compact_weights or settings.precision == "fp16",
        streamed=frozenset(block.name for block in blocks if streams),
        from_disk=True,
    )
    module = place(skeleton.module, skeleton.sources, blocks, layout, transport).module
    return module if changes.trains(encoder) else module.requires_grad_(False)


def encoder_dtype(family: Family, encoder: TextEncoder, settings: Settings) -> torch.dtype:
    overflows = settings.precision == "fp16" and family.overflows_fp16 and not encoder.trainable
    return torch.float32 if overflows else settings.dtype


def _trained_dtype(changes: Changes, settings: Settings) -> torch.dtype:
    return DTYPES[settings.master_weights] if changes.method == "full" else torch.float32
