"""A row is one picture with all that goes with it. Rows are stacked once, field by field."""

import random
from collections.abc import Sequence

import torch

from trainer.families.base import Family
from trainer.families.text import Fields
from trainer.memory.transport import Transport
from trainer.objectives import Level, Objective, noise_position
from trainer.recipe.schema import Train


def stack(rows: Sequence[Fields], transport: Transport) -> Fields:
    batch = {}
    for key, first in rows[0].items():
        batch[key] = transport.empty([len(rows), *first.shape], first.dtype)
        for destination, row in zip(batch[key], rows, strict=True):
            destination.copy_(row[key], non_blocking=True)
    return batch


def split_into_passes(rows: Sequence[Fields], micro_batch: int) -> list[list[Fields]]:
    buckets: dict[torch.Size, list[Fields]] = {}
    for row in rows:
        buckets.setdefault(row["noise"].shape, []).append(row)
    return [bucket[i : i + micro_batch] for bucket in buckets.values() for i in range(0, len(bucket), micro_batch)]


class Noiser:
    """A row's noise level and draws, from its seed alone. They are made on the CPU, so any card gets the same."""

    def __init__(self, family: Family, objective: Objective, train: Train) -> None:
        self._family, self._objective, self._train = family, objective, train

    def level(self, seed: int, width: int, height: int, quantile: float | None = None) -> Level:
        quantile = random.Random(seed).random() if quantile is None else quantile
        return self._objective.level(noise_position(quantile, self._train, self._family.time_shift(width, height)))

    def fields(self, seed: int, width: int, height: int, weight: float, quantile: float | None = None) -> Fields:
        level, shape = self.level(seed, width, height, quantile), self._family.latent_shape(width, height)
        generator = torch.Generator().manual_seed(seed)
        latent_draw, noise = torch.randn(shape, generator=generator), torch.randn(shape, generator=generator)
        if self._train.noise_offset:
            noise += self._train.noise_offset * torch.randn(shape[0], 1, 1, generator=generator)
        if self._train.min_snr:
            weight *= self._objective.min_snr_weight(level, self._train.min_snr)
        scalars = {"time": level.time, "signal_level": level.signal, "noise_level": level.noise, "weight": weight}
        numbers = {key: torch.tensor(value, dtype=torch.float32) for key, value in scalars.items()}
        return {"latent_draw": latent_draw, "noise": noise, **numbers}


def size_ids(original: tuple[int, int], top_left: tuple[int, int], target: tuple[int, int]) -> torch.Tensor:
    """SDXL's conditioning on sizes, which are given here as (width, height)."""
    return torch.tensor([*original[::-1], *top_left, *target[::-1]], dtype=torch.float32)
