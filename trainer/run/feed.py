"""This process's rows for each step, made ready one step ahead."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from trainer.data.catalog import Catalog
from trainer.data.framing import crop_offset
from trainer.data.stream import Draw, RowStream
from trainer.engine.networks import Networks
from trainer.engine.rows import Noiser, size_ids, split_into_passes
from trainer.families.text import Fields
from trainer.memory.settings import Settings
from trainer.recipe.schema import Recipe
from trainer.run.latents import Latents
from trainer.run.texts import Texts
from trainer.run.world import World

_LONGEST_WINDOW = 512


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        catalog: Catalog,
        networks: Networks,
        texts: Texts,
        latents: Latents,
        settings: Settings,
        world: World,
    ) -> None:
        self._recipe, self._networks, self._settings, self._world = recipe, networks, settings, world
        self._texts, self._latents, self._stream = texts, latents, RowStream(recipe, catalog)
        self._noiser = Noiser(networks.family, networks.family.objective(), recipe.train)
        self._worker = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Fields]]] = {}
        self._window: dict[int, Tensor] = {}

    def passes(self, step: int) -> list[list[Fields]]:
        pending = self._ahead.pop(step, None)
        rows = pending.result() if pending else self._rows(step)
        if step + 1 < self._recipe.train.steps:
            self._ahead = {step + 1: self._worker.submit(self._rows, step + 1)}
        if self._networks.modulation:
            rows = [{**row, "modulation": values} for row, values in zip(rows, self._modulation(step), strict=True)]
        return self._padded(split_into_passes(rows, self._settings.micro_batch), self._stream.draws(step))

    def fixed_passes(self, draws: Sequence[Draw], quantiles: Sequence[float]) -> list[list[Fields]]:
        """This process's part of rows whose noise levels are given."""
        rows = [self.row(*each) for each in zip(self._mine(draws), self._world.share(quantiles) or [0.5], strict=True)]
        if self._networks.modulation:
            table = self._networks.modulation_table(rows, self._recipe.train.guidance)
            rows = [{**row, "modulation": values} for row, values in zip(rows, table, strict=True)]
        return self._padded(split_into_passes(rows, self._settings.micro_batch), draws)

    def row(self, draw: Draw, quantile: float | None = None) -> Fields:
        example, size = draw.example, (draw.example.bucket.width, draw.example.bucket.height)
        return {
            **self._texts.fields(draw.caption, self._networks.encoders),
            **self._latents.fields((example, draw.flip), draw.crop),
            **self._noiser.fields(draw.seed, *size, draw.weight, quantile),
            "size_ids": size_ids(example.size, crop_offset(example, draw.flip, draw.crop), size),
        }

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _rows(self, step: int) -> list[Fields]:
        return [self.row(draw) for draw in self._mine(self._stream.draws(step))]

    def _mine(self, draws: Sequence[Draw]) -> list[Draw]:
        """A process that has no row takes one that weighs nothing, and so has gradients to exchange like the rest."""
        return self._world.share(draws) or [replace(draws[0], weight=0.0)]

    def _padded(self, passes: list[list[Fields]], draws: Sequence[Draw]) -> list[list[Fields]]:
        """Sharded blocks are gathered in every pass, so all processes must make equally many."""
        if not self._settings.shard:
            return passes
        size, micro_batch = self._world.size, self._settings.micro_batch
        by_process = (Counter(draw.example.bucket for draw in draws[rank::size]) for rank in range(size))
        most = max(sum(-(-count // micro_batch) for count in buckets.values()) for buckets in by_process)
        return passes + [[{**passes[0][0], "weight": torch.zeros(())}]] * (most - len(passes))

    def _modulation(self, step: int) -> Tensor:
        """Windows start at fixed steps, so that a resumed run computes exactly the same products."""
        if step not in self._window:
            assert self._networks.modulation
            self._window = {}
            rows_per_step = len(self._mine(self._stream.draws(step)))
            length = max(1, min(self._networks.modulation.window_rows, _LONGEST_WINDOW) // rows_per_step)
            first = step - step % length
            steps = range(first, min(first + length, self._recipe.train.steps))
            rows = [self._conditioning(draw) for each in steps for draw in self._mine(self._stream.draws(each))]
            table = self._networks.modulation_table(rows, self._recipe.train.guidance)
            self._window = dict(zip(steps, table.split(rows_per_step), strict=True))
        return self._window[step]

    def _conditioning(self, draw: Draw) -> Fields:
        level = self._noiser.level(draw.seed, draw.example.bucket.width, draw.example.bucket.height)
        text = self._texts.fields(draw.caption, self._networks.encoders, only=self._networks.family.modulation_encoder)
        return {**text, "time": torch.tensor(level.time, dtype=torch.float32)}
