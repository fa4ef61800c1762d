"""A model's repeated blocks, and which of them checkpointing and streaming take first."""

from collections.abc import Sequence
from dataclasses import dataclass

_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class Block:
    name: str
    cost: int = 1
    """Arithmetic to recompute the block per byte that this frees, relative to the model's other blocks."""
    tails: tuple[str, ...] = ()
    """Linear layers whose outputs go only into the block's own, so that a replay can skip them."""


def checkpointed(blocks: Sequence[Block], count: int) -> set[str]:
    """The cheapest, and of equals the earliest: later blocks have been freed by the time that those replay."""
    return {block.name for block in sorted(blocks, key=lambda block: block.cost)[:count]}


def streamed(blocks: Sequence[Block], count: int) -> set[str]:
    """Spread evenly, so that resident blocks' arithmetic hides the copies."""
    order = sorted(range(len(blocks)), key=lambda index: index * _GOLDEN_RATIO % 1)
    return {blocks[index].name for index in order[:count]}
