"""For transformers that read a caption of its own length and a picture as one sequence."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from trainer.families.parts.component import Fields
from trainer.families.parts.flow import FlowFamily

_EVEN = "even_captions"


class SingleStreamFamily(FlowFamily):
    """It has one text encoder, and a batch's padding is masked."""

    caption_multiple: ClassVar[int] = 1
    """Of the lengths to which the transformer itself fills a caption."""

    def padded(self, rows: Sequence[Fields]) -> list[Fields]:
        """Notes for `key_masks` if no row has anything to hide. The fastest attention kernel takes no mask."""
        [encoder] = self.encoders
        captions = [own[key] for own in map(encoder.own, rows) for key in encoder.masked_fields if key in own]
        if len({math.ceil(len(caption) / self.caption_multiple) for caption in captions}) == 1:
            rows = [row | {_EVEN: torch.tensor(True)} for row in rows]
        return super().padded(rows)


class GuidedFromZero(FlowFamily):
    """Its pipeline counts guidance from the prompted prediction: 0 is none, where most have 1."""

    def is_guided(self, guidance: float) -> bool:
        return guidance > 0

    def guided(self, without: Tensor, prompted: Tensor, guidance: float) -> Tensor:
        return prompted + guidance * (prompted - without)


def key_masks(batch: Fields, visible: Tensor, picture_tokens: int) -> tuple[Tensor | None, Tensor | None]:
    """For attention within the captions, and within the captions followed by the picture."""
    if _EVEN in batch:
        return None, None
    text = visible[:, None, None]
    return text, torch.nn.functional.pad(text, (0, picture_tokens), value=True)


def grid_positions(rows: int, columns: int, device: torch.device) -> Tensor:
    """Each token's place on three axes: zero, its row and its column."""
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in (1, rows, columns))
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, 3)


def rotations(positions: Tensor, widths: Sequence[int], base: float) -> Tensor:
    """The table that `flow.rotate` takes. Each axis of `positions` turns its own `width` of a head's channels."""
    angles = []
    for axis, width in enumerate(widths):
        exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
        angles.append(positions[..., axis, None] * base**-exponents)
    joined = torch.cat(angles, dim=-1)[..., None, :]
    return torch.stack([joined.cos(), joined.sin()], dim=-1)
