"""Common cards. Rates are the makers' dense peaks; usable memory is what is typically free, in GiB."""

import difflib
import os
import re
from dataclasses import dataclass, replace

from trainer.errors import BadInput

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    size: int
    """As sold, in GB."""
    usable: float
    bf16: bool
    half_tflops: float
    fp32_tflops: float
    memory_gbps: float
    link_gbps: float
    context_mib: int = 450
    like: str | None = None
    """For a real card, the table's entry that lends it its rates."""

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


CARDS = (
    Card("RTX 3050 Laptop", 4, 3.6, True, 14, 7, 192, 10),
    Card("RTX 4060", 8, 7.3, True, 30, 15, 272, 12),
    Card("RTX 3060", 12, 11.3, True, 25.5, 12.7, 360, 22),
    Card("RTX 4060 Ti", 16, 15.2, True, 44, 22, 288, 12),
    Card("RTX 4090", 24, 23.1, True, 165, 82.6, 1008, 22, 550),
    Card("RTX 3090", 24, 23.1, True, 71, 35.6, 936, 22),
    Card("RTX 5090", 32, 30.8, True, 209, 105, 1792, 40, 650),
    Card("T4", 16, 14.5, False, 65, 8.1, 320, 11),
    Card("V100", 32, 31.7, False, 112, 14, 900, 11),
    Card("V100 16GB", 16, 15.7, False, 112, 14, 900, 11),
    Card("L4", 24, 22.0, True, 121, 30, 300, 22),
    Card("L40S", 48, 44.4, True, 362, 91, 864, 22, 600),
    Card("A100", 80, 79.15, True, 312, 19.5, 1935, 22, 600),
    Card("A100 40GB", 40, 39.4, True, 312, 19.5, 1555, 22, 600),
    Card("H100", 80, 79.1, True, 989, 67, 3350, 50, 800),
)


def cpu_card() -> Card:
    cores = os.cpu_count() or 1
    return Card("cpu", 0, 0, True, 0.033 * cores, 0.115 * cores, 10, 5, 0)


def named_card(name: str) -> Card:
    cards = {_key(card.name): card for card in (*CARDS, cpu_card())}
    if _key(name) not in cards:
        close = difflib.get_close_matches(_key(name), cards, 1)
        raise BadInput(
            f"The card {name!r} is not in the table." + (f" Did you mean {cards[close[0]].name}?" if close else ""),
            f"Give its size with --vram, or one of: {', '.join(card.name for card in cards.values())}.",
        )
    return cards[_key(name)]


def typical_card(size: float) -> Card:
    """The table's first card with bf16 that is nearest to this size."""
    return min((card for card in CARDS if card.bf16), key=lambda card: abs(card.size - size))


def card_like(name: str, size: float, bf16: bool) -> Card:
    """For a real card: its own name and abilities, with the rates of the table's nearest."""
    matches = [card for card in CARDS if _key(card.name) in _key(name)]
    fallback = typical_card(size) if bf16 else named_card("T4")
    nearest = max(matches, key=lambda card: len(card.name), default=fallback)
    return replace(nearest, name=name, bf16=bf16, like=nearest.name)


def usable_bytes(card: Card, vram: float) -> int:
    """A whole number is a card's size as sold. A fraction, or any figure for a CPU, is the budget itself in GiB."""
    if card.is_cpu or vram != int(vram):
        return int(vram * GIB)
    if vram == card.size:
        return int(card.usable * GIB)
    nearest = typical_card(vram)
    return int(vram * nearest.usable / nearest.size * GIB)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[^a-z0-9]", "", name.lower())
