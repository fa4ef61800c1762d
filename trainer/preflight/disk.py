"""What a run will write."""

import math

from trainer.engine.defaults import text_options
from trainer.memory.settings import Settings
from trainer.preflight.estimate import Estimator
from trainer.preflight.memo import remembered
from trainer.preflight.workload import Workload

_PNG_BYTES_PER_PIXEL = 2


def disk_needs(work: Workload, settings: Settings, estimator: Estimator | None) -> dict[str, int]:
    """Without an estimator, only the caches."""
    recipe, family, options = work.recipe, work.family, text_options(work.recipe.data)
    shapes = [
        shape for e in work.frozen_encoders for shape in e.output_shapes(family.configs[e.name], options).values()
    ]
    latent = 2 * 4 * math.prod(family.latent_shape(work.bucket.width, work.bucket.height))
    needs = {
        "text cache": work.captions * sum(map(math.prod, shapes)) * settings.dtype.itemsize * settings.cache_text,
        "latent cache": work.pictures * latent * (1 + recipe.data.flip) * settings.cache_latents,
    }
    if estimator:
        trained, train = estimator.trained_bytes, recipe.train
        kept = min(-(-train.steps // train.save_every), (train.keep_checkpoints or train.steps) + 1)
        rounds = train.steps // recipe.samples.every + 1
        pixels = (
            work.missing_priors * work.bucket.area
            + rounds * work.sample_count * work.samples.width * work.samples.height
        )
        needs["download"] = sum(_component_bytes(work, name) for name in work.absent)
        needs["checkpoints"] = int(kept * trained * estimator.state_per_byte)
        needs["output"] = 2 * trained + pixels * _PNG_BYTES_PER_PIXEL
    return needs


def _component_bytes(work: Workload, name: str) -> int:
    def count() -> int:
        return sum(parameter.numel() for parameter in work.family.skeleton(name).parameters())

    return remembered(int, ("parameters", work.family.configs[name]), count) * work.stored_dtypes[name].itemsize
