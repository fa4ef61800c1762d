"""Planning `sample`: three stages, with the denoiser resident, split over several cards, or streamed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from trainer.errors import DoesNotFit
from trainer.memory import blocks as choose
from trainer.memory.settings import Settings
from trainer.memory.streaming import SLOTS
from trainer.preflight.allowances import Need, need_of
from trainer.preflight.census import Census
from trainer.preflight.levers import levers_for
from trainer.preflight.plan import Shortfall, shortfalls
from trainer.preflight.target import Target
from trainer.preflight.traces import Traces
from trainer.preflight.usage import Usage
from trainer.preflight.workload import Workload

Cards = dict[str, int | None]
"""Each block's card, or None if it is streamed through the first."""

_CONFIRMATIONS = 4


@dataclass(frozen=True)
class GenerationPlan:
    targets: Sequence[Target]
    settings: Settings
    cards: Cards
    stages: dict[str, Need]
    """On the first card, which runs every stage."""
    other_cards: list[int]
    """Bytes on each further card while denoising, allowances included."""

    @property
    def excess(self) -> int:
        return max(0, self._worst.nbytes)

    @property
    def _worst(self) -> Shortfall:
        first, *others = self.targets
        elsewhere = zip(self.other_cards, others, strict=True)
        short = [Shortfall("denoise", "memory on a further card", used - card.budget) for used, card in elsewhere]
        return max(shortfalls(self.stages, first) + short, key=lambda each: each.nbytes)

    def as_json(self) -> dict[str, object]:
        stages = {name: need.as_json() for name, need in self.stages.items()}
        used = [self.stages["denoise"].device_bytes, *self.other_cards]
        cards = [
            {
                "card": target.card.name,
                "budget_bytes": target.budget,
                "denoise_bytes": nbytes,
                "blocks": self.blocks_on(index),
            }
            for index, (target, nbytes) in enumerate(zip(self.targets, used, strict=True))
        ]
        keys = ("precision", "compact_weights", "precompute_modulation", "stream_text_encoder", "stream_from")
        memory = {key: getattr(self.settings, key) for key in (*keys, "sample_batch", "tile_samples")}
        memory["streamed_blocks"] = self.blocks_on(None)
        return {"fits": not self.excess, "memory": memory, "phases": stages, "cards": cards}

    def blocks_on(self, card: int | None) -> int:
        return list(self.cards.values()).count(card)

    def refusal(self) -> DoesNotFit:
        size_matters = self._worst.resource != "host RAM" and self._worst.phase != "encode_text"
        remedy = "Use a smaller --size, or free some memory." if size_matters else "Free some memory."
        return DoesNotFit(f"This does not fit: {self._worst}.", remedy)


def plan_generation(work: Workload, targets: Sequence[Target]) -> GenerationPlan:
    first, sampling = targets[0], work.samples
    common = replace(first, card=replace(first.card, bf16=all(target.card.bf16 for target in targets)))
    levers, traces = levers_for(work, common), Traces(work, cuda=not first.card.is_cpu)
    settings = levers.first.but(compact_weights=levers.options["compact_weights"][-1])

    def first_that_fits(keys: Sequence[str], usage: Callable[[Settings], Usage]) -> tuple[Settings, Need]:
        for option in levers.combinations(settings, *keys):
            need = need_of(usage(option), first, option)
            if need.fits(first):
                break
        return option, need

    encoders = list(work.family.encoders)
    settings, text = first_that_fits(("stream_text_encoder", "text_batch"), lambda s: traces.encode_text(s, encoders))
    settings, decode = first_that_fits(("tile_samples",), lambda s: traces.decode(s, sampling, for_training=False))
    census = traces.census(settings, training=False)

    def planned(option: Settings, cards: Cards) -> GenerationPlan:
        usage = traces.denoise(option, sampling, cards)
        others = [usage.other_cards.get(f"card {index}", 0) for index in range(1, len(targets))]
        needs = [need_of(Usage(nbytes), target, option) for nbytes, target in zip(others, targets[1:], strict=True)]
        stages = {"encode_text": text, "denoise": need_of(usage, first, option), "decode": decode}
        return GenerationPlan(
            targets, option, cards, stages, [n.device_bytes if n.usage.tensor_bytes else 0 for n in needs]
        )

    batches = levers.options["sample_batch"]
    for precompute in (False, True)[: 1 + census.can_precompute]:
        for batch in (
            batches if sum(census.block_bytes(name, precompute) for name in census.frozen) < first.budget else ()
        ):
            option = settings.but(precompute_modulation=precompute, sample_batch=batch)
            if not (plan := planned(option, {block.name: 0 for block in census.blocks})).excess:
                return plan
    option = settings.but(precompute_modulation=census.can_precompute, sample_batch=batches[-1], stream_from="disk")
    leanest = planned(option, dict.fromkeys(block.name for block in census.blocks))
    # All that the first card needs besides blocks. Another card needs no more.
    working = leanest.stages["denoise"].device_bytes - _slot_bytes(census, option)
    for _ in range(0 if leanest.excess else _CONFIRMATIONS):
        cards = _device_map(census, option, [target.budget - working for target in targets])
        for source in ("ram", "disk"):
            if not (plan := planned(option.but(stream_from=source), cards)).excess:
                return plan
        working += plan.excess
    return leanest


def _slot_bytes(census: Census, settings: Settings) -> int:
    return SLOTS * max(census.block_bytes(block.name, settings.precompute_modulation) for block in census.blocks)


def _device_map(census: Census, settings: Settings, room: list[int]) -> Cards:
    """accelerate's map, over each block's exact bytes. What it would offload is streamed."""
    from accelerate import infer_auto_device_map

    logging.getLogger("accelerate.utils.modeling").setLevel(logging.ERROR)  # a dry run's cards are not here
    sizes = {block.name: census.block_bytes(block.name, settings.precompute_modulation) for block in census.blocks}
    room = [int(0.98 * nbytes) for nbytes in room]  # for the allocator's slack on the blocks themselves
    if len(room) == 1:
        counts = range(len(sizes) + 1)
        rest = census.block_bytes("", settings.precompute_modulation)
        fitting = (n for n in counts if census.frozen_bytes(n, settings.precompute_modulation)[0] - rest <= room[0])
        streamed = choose.streamed(census.blocks, next(fitting, len(sizes)))
        return {name: None if name in streamed else 0 for name in sizes}
    stand_in = nn.ModuleList(nn.ParameterList([_meta_bytes(nbytes)]) for nbytes in sizes.values())
    # accelerate itself keeps one block's room free on the first card; streaming needs a second.
    limits = {
        index: max(nbytes - (index == 0) * _slot_bytes(census, settings) // SLOTS, 0)
        for index, nbytes in enumerate(room)
    }
    found = infer_auto_device_map(stand_in, limits, no_split_module_classes=["ParameterList"], clean_result=False)
    places = (found[str(index)] for index in range(len(sizes)))
    return {name: place if isinstance(place, int) else None for name, place in zip(sizes, places, strict=True)}


def _meta_bytes(count: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, dtype=torch.uint8, device="meta"), requires_grad=False)
