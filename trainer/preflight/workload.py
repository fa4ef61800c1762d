"""What preflight needs to know of a run: the recipe, the model's shape and the amounts of data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from trainer.data.buckets import Bucket, all_buckets
from trainer.data.catalog import Catalog
from trainer.data.stream import RowStream
from trainer.engine.build import Changes
from trainer.engine.defaults import sample_size, text_options, training_side, with_defaults
from trainer.engine.sampling import Sampling
from trainer.families.base import Family
from trainer.families.text import TextEncoder
from trainer.formats.lora_files import read_lora
from trainer.lora.adapter import Adapter
from trainer.models.model import Model
from trainer.recipe.schema import Recipe
from trainer.seeds import digest

ASSUMED_PICTURES = 20


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    """With the family's defaults filled in."""
    family: Family
    stored_dtypes: dict[str, torch.dtype]
    bucket: Bucket
    """The largest."""
    mixes_buckets: bool = False
    pictures: int = ASSUMED_PICTURES
    captions: int = ASSUMED_PICTURES
    missing_priors: int = 0
    processes: int = 1
    start: Adapter = field(default_factory=dict)
    absent: tuple[str, ...] = ()
    """The components whose weights are not on this machine."""

    @classmethod
    def of(cls, recipe: Recipe, model: Model, catalog: Catalog | None = None, processes: int = 1) -> "Workload":
        """Without a catalog, it is for the worst bucket that any picture could land in."""
        family = model.family
        recipe = with_defaults(recipe, family)
        found = {name: model.stored_dtype(name) for name in family.components}
        expected = torch.float16 if recipe.base.variant == "fp16" else family.published_dtype
        stored = {name: dtype or expected for name, dtype in found.items()}
        absent = tuple(name for name, dtype in found.items() if dtype is None)
        start = read_lora(recipe.lora.init, family) if recipe.lora.init else {}
        missing = recipe.prior.count if recipe.prior else 0
        buckets, pictures, captions = (
            set(all_buckets(recipe.data, family.pixel_multiple)),
            ASSUMED_PICTURES,
            ASSUMED_PICTURES,
        )
        if catalog:
            examples = catalog.subjects + catalog.priors + catalog.held_out
            missing, side = catalog.missing_priors, training_side(recipe.data, family)
            buckets = {example.bucket for example in examples} | ({Bucket(side, side)} if missing else set())
            pictures, captions = len(examples), len(RowStream(recipe, catalog).captions())
        captions += len(recipe.samples.prompts)
        largest = max(buckets, key=lambda bucket: (bucket.area, bucket))
        mixes = len(buckets) > 1 or isinstance(recipe.data.resolution, list)
        return cls(
            recipe, family, stored, largest, mixes, pictures + missing, captions, missing, processes, start, absent
        )

    @property
    def rows(self) -> int:
        """Per step, on the busiest process."""
        return -(-self.recipe.rows_per_step // self.processes)

    @property
    def changes(self) -> Changes:
        return Changes.of(self.recipe, self.start)

    @property
    def frozen_encoders(self) -> list[TextEncoder]:
        return [encoder for encoder in self.family.encoders if not self.changes.trains(encoder)]

    @property
    def sample_count(self) -> int:
        return len(self.recipe.samples.prompts) * self.recipe.samples.count

    @property
    def samples(self) -> Sampling:
        samples = self.recipe.samples
        size = sample_size(samples, self.recipe.data, self.family)
        return Sampling(*size, samples.steps or 1, samples.guidance or 0.0, samples.negative_prompt)

    @property
    def class_images(self) -> Sampling:
        side, prior = training_side(self.recipe.data, self.family), self.recipe.prior
        return Sampling(side, side, (prior and prior.steps) or 1, self.family.sampling_defaults.guidance)

    def with_memory(self, **keys: Any) -> "Workload":
        return replace(self, recipe=self.recipe.but(memory=self.recipe.memory.but(**keys)))

    def passes(self, micro_batch: int) -> int:
        return -(-self.rows // micro_batch)

    def accumulates(self, micro_batch: int) -> bool:
        return self.passes(micro_batch) > 1 or (self.mixes_buckets and self.rows > 1)

    @cached_property
    def model_identity(self) -> str:
        """Changes with whatever can change a trace of the encoders or the VAE, besides the pictures' size."""
        start = {
            component: {name: (update.rank, update.magnitude is None) for name, update in layers.items()}
            for component, layers in self.start.items()
        }
        return digest(self.family.configs, self.stored_dtypes, start, text_options(self.recipe.data))

    @cached_property
    def identity(self) -> str:
        """Changes with whatever can change any trace."""
        kept = {
            "method": True,
            "lora": True,
            "train": {"text_encoder", "ema"},
            "optimizer": {"name"},
            "data": {"masked_loss"},
        }
        sizes = self.bucket, self.mixes_buckets, self.rows, self.processes, bool(self.sample_count)
        samplings = self.samples, self.class_images
        return digest(self.recipe.model_dump(include=kept), self.model_identity, sizes, samplings)  # type: ignore[arg-type]
