"""Rotary positions on four axes, as Flux.2 and FLUX 3 count them: picture, row, column and place in the text."""

import torch
from torch import Tensor


def text_positions(tokens: int, device: torch.device) -> Tensor:
    return _grid((1, 1, 1, tokens), device)


def picture_positions(latents: Tensor, picture: int = 0, place: int = 0) -> Tensor:
    """Of each cell, row by row. References are set apart on the first or the last axis."""
    positions = _grid((1, *latents.shape[-2:], 1), latents.device)
    positions[:, 0].fill_(picture)
    positions[:, -1].fill_(place)
    return positions


def rotary_table(cos: Tensor, sin: Tensor) -> Tensor:
    """From diffusers' form, which repeats each value, to the one that `flow.rotate` takes for every head."""
    return torch.stack([cos[:, None, ::2], sin[:, None, ::2]], dim=-1)


def _grid(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in lengths)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, len(lengths))
