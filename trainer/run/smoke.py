"""A recipe's own data and options, for a few steps on the CPU, on a small model of its family."""

import os
import tempfile
from pathlib import Path

from trainer.data.catalog import read_catalog
from trainer.engine.defaults import with_defaults
from trainer.formats.lora_files import read_lora
from trainer.lora.attach import check_start
from trainer.models.opening import open_model
from trainer.models.synthetic import random_model
from trainer.preflight.planner import untraced_plan
from trainer.publish.trackers import check_trackers
from trainer.recipe.schema import Logging, Recipe
from trainer.run.training import train
from trainer.terminal import say

_STEPS = 3
_MOST_CACHED = 32
_LARGEST_BATCH = 4


def smoke_test(recipe: Recipe) -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    real = open_model(recipe.model, recipe.base, planning=True).family
    check_trackers(recipe.logging)
    catalog = read_catalog(with_defaults(recipe, real), real.pixel_multiple, remember=False)
    if recipe.lora.init:
        check_start(read_lora(recipe.lora.init, real).get(real.denoiser, {}), recipe.lora)
    small = real.resized("narrow")
    side = max(2 * small.pixel_multiple, 32)
    with tempfile.TemporaryDirectory(prefix="fitbooth-smoke-") as scratch:
        say(f"Smoke test: {_STEPS} steps on a small {real.title} with random weights. Nothing is kept.")
        train(
            _scaled_down(recipe, Path(scratch) / "run", side, len(catalog.subjects)), random_model(small), untraced_plan
        )
    say("The smoke test passed.")


def _scaled_down(recipe: Recipe, folder: Path, side: int, pictures: int) -> Recipe:
    several = isinstance(recipe.data.resolution, list)
    uncached = {"cache_latents": False, "cache_text": False} if pictures > _MOST_CACHED else {}
    # These keys describe the real machine, or would take minutes on a CPU.
    machine = dict.fromkeys(("vram", "ram", "precision", "compile", "cuda_graphs", "shard"), "auto")
    batch_size = min(recipe.train.batch_size, _LARGEST_BATCH)
    return recipe.but(
        output_dir=folder,
        cache_dir=None,
        data=recipe.data.but(
            resolution=[side // 2, side] if several else side, max_text_tokens=min(recipe.data.max_text_tokens, 64)
        ),
        prior=recipe.prior and recipe.prior.but(images=None, count=min(recipe.prior.count, 2), steps=2),
        lora=recipe.lora.but(init=None),
        train=recipe.train.but(steps=_STEPS, save_every=_STEPS, batch_size=batch_size),
        optimizer=recipe.optimizer.but(warmup_steps=min(recipe.optimizer.warmup_steps, 1)),
        samples=recipe.samples.but(prompts=recipe.samples.prompts[:2], count=1, steps=2, size=None, every=_STEPS),
        validation=recipe.validation and recipe.validation.but(timesteps=1),
        logging=Logging(),
        hub=None,
        memory=recipe.memory.but(**machine, **uncached),
    )
