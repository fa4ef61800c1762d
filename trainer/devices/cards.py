"""A card as the planner sees it, and finding one by its name or size."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from trainer.devices import card_table
from trainer.devices.backend import GIB, Backend
from trainer.devices.cpu.backend import HOST_BACKEND
from trainer.devices.cuda.backend import CudaBackend
from trainer.devices.observations import Calibration
from trainer.errors import BadInput

# `--vram N` alone means the nearest of these, and of two as near the earlier.
_TYPICAL = (
    "RTX 3050 Laptop",
    "RTX 4060",
    "RTX 3060",
    "RTX 4060 Ti",
    "RTX 4090",
    "RTX 5090",
    "L40S",
    "A100",
    "A100 40GB",
)
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|amd|radeon|[rg]tx|rx|gpu|generation|blackwell|workstation|edition|sxm\d?|hbm\de?"
)
_SIZE = re.compile(r"(?<!\w)(\d{1,3}) ?gb\b")


@dataclass(frozen=True)
class Card:
    name: str
    size: int
    """As sold, in GB."""
    usable: float
    """What is typically free, in GiB."""
    bf16: bool
    half_tflops: float
    fp32_tflops: float
    memory_gbps: float
    link_gbps: float
    context_mib: int = 450
    int8_tops: float = 0
    fp8_tflops: float = 0
    """Dense rates of its matrix units, 0 where it has none for the type."""
    fp16: bool = True
    """Whether computing in fp16 is sound on it."""
    like: str | None = None
    """For a real card, the table's entry that lends it its rates."""
    is_unknown: bool = False
    """The table lacks it, so that `like` is another card."""
    backend: Backend = field(default_factory=CudaBackend)
    calibration: Calibration = field(default_factory=Calibration)
    """Empty for a card that is only named."""


def _cards(rows: Sequence[card_table.Row], bf16: bool, fp16: bool) -> list[Card]:
    return [
        Card(name, size, usable, bf16, half, fp32, memory, link, context, int8_tops=int8, fp8_tflops=fp8, fp16=fp16)
        for name, size, usable, half, fp32, memory, link, context, int8, fp8 in rows
    ]


CARDS = (
    *_cards(card_table.WITH_BF16, bf16=True, fp16=True),
    *_cards(card_table.WITH_FP16, bf16=False, fp16=True),
    *_cards(card_table.WITH_FP32_ONLY, bf16=False, fp16=False),
)


def cpu_card() -> Card:
    cores = os.cpu_count() or 1
    return Card("cpu", 0, 0, True, 0.033 * cores, 0.115 * cores, 10, 5, 0, backend=HOST_BACKEND)


def named_card(name: str) -> Card:
    """Takes the name as people type it, or as the driver gives it."""
    model, size = _model_and_size(name)
    if model == "cpu":
        return cpu_card()
    for card in _sizes_of(model):
        if size in (None, card.size):
            return card
    for card in CARDS:  # with the size run into the name
        if _model_and_size(card.name)[0] + f"{card.size}gb" == model:
            return card
    names = {_model_and_size(card.name)[0]: card.name for card in reversed(CARDS)}
    close = [names[each] for each in difflib.get_close_matches(model, names, 3)]
    raise BadInput(
        f"The card {name!r} is not in the table." + (f" Did you mean {' or '.join(close)}?" if close else ""),
        "Name a similar card and give this one's size with --vram, or give --vram alone.",
    )


def typical_card(size: float) -> Card:
    return min(map(named_card, _TYPICAL), key=lambda card: abs(card.size - size))


def card_like(name: str, size: float, bf16: bool, fp16: bool = True) -> Card:
    """For a real card of `size` GiB: its own name and abilities, with its rates from the table or a stand-in's."""
    sizes = _sizes_of(_model_and_size(name)[0])
    if sizes:
        entry = min(sizes, key=lambda card: abs(card.size - size))
    elif bf16:
        entry = typical_card(size)
    else:
        entry = named_card("T4" if fp16 else "GTX 1660")
    return replace(entry, name=name, bf16=bf16, fp16=fp16, like=entry.name, is_unknown=not sizes)


def with_common_types(card: Card, others: Sequence[Card]) -> Card:
    """`card`, computing only in what all of `others` can."""
    return replace(
        card,
        bf16=all(each.bf16 for each in others),
        fp16=all(each.fp16 for each in others),
        int8_tops=card.int8_tops if all(each.int8_tops for each in others) else 0,
        fp8_tflops=card.fp8_tflops if all(each.fp8_tflops for each in others) else 0,
    )


def usable_bytes(card: Card, vram: float) -> int:
    """A whole number is a card's size as sold. A fraction, or any figure for a CPU, is the budget itself in GiB."""
    if card.backend.shares_host_memory or vram != int(vram):
        return int(vram * GIB)
    if vram == card.size:
        return int(card.usable * GIB)
    nearest = typical_card(vram)
    return int(vram * nearest.usable / nearest.size * GIB)


def _sizes_of(model: str) -> list[Card]:
    """Only the whole name counts, since an L40 is no L4. A PCIe form with no row of its own has the plain card's."""
    for spelling in (model, model.removesuffix("pcie")):
        if found := [card for card in CARDS if _model_and_size(card.name)[0] == spelling]:
            return found
    return []


@cache
def _model_and_size(name: str) -> tuple[str, int | None]:
    name = name.lower().replace("_", " ")
    if "pro" not in name:  # an RTX PRO Max-Q is a desktop card
        name = re.sub(r"(with )?max-?q( design)?", "laptop", name)
    name = re.sub(r"mobile|notebook", "laptop", name)
    size = _SIZE.search(name)
    return re.sub(r"[^a-z0-9]", "", _FILLER.sub("", _SIZE.sub("", name))), int(size[1]) if size else None
