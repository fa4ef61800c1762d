"""What a run will write."""

import math

from trainer.families.parts.text_encoder import TextOptions
from trainer.formats.tool_file import is_padded, padding_values
from trainer.memory.settings import DTYPES, Settings
from trainer.preflight.planning.estimate import Estimator
from trainer.preflight.trace.memo import remembered
from trainer.preflight.workload import Workload

_PNG_BYTES_PER_PIXEL = 2
_TRAINED_VALUE_BYTES = 4


def disk_needs(work: Workload, settings: Settings, estimator: Estimator | None) -> dict[str, int]:
    """Without an estimator, only the caches."""
    recipe, family, options = work.recipe, work.family, TextOptions.of(work.recipe.data)
    shapes = [
        shape for e in work.frozen_encoders for shape in e.output_shapes(family.configs[e.name], options).values()
    ]
    latent = 2 * 4 * math.prod(family.latent_shape(work.bucket.width, work.bucket.height))
    needs = {"text cache": 0, "latent cache": 0}
    if settings.cache_text:
        needs["text cache"] = work.captions * sum(map(math.prod, shapes)) * settings.dtype.itemsize
    if settings.cache_latents:
        needs["latent cache"] = work.pictures * latent * (2 if recipe.data.flip else 1)
    if estimator:
        trained, train = estimator.trained.weights, recipe.train
        kept = min(-(-train.steps // train.save_every), (train.keep_checkpoints or train.steps) + 1)
        rounds = train.steps // recipe.samples.every + 1
        sampled = recipe.samples.count * sum(each.width * each.height for each in work.prompt_samplings)
        pixels = work.missing_priors * work.bucket.area + rounds * sampled
        needs["download"] = sum(_component_bytes(work, name) for name in work.absent)
        needs["checkpoints"] = kept * estimator.trained.between_steps
        needs["output"] = 2 * trained + pixels * _PNG_BYTES_PER_PIXEL
        if recipe.method == "lora":
            padding, values = _padding_values(work), trained // _TRAINED_VALUE_BYTES
            needs["output"] += padding * _TRAINED_VALUE_BYTES
            if is_padded(family, recipe.lora):
                values += padding
            files = math.ceil(train.steps / train.save_every) + 1
            needs["loras"] = files * values * DTYPES[recipe.lora.save_as].itemsize
    return needs


def _padding_values(work: Workload) -> int:
    family, lora = work.family, work.for_tracing.recipe.lora
    key = "padding", family.name, family.configs[family.denoiser], lora.model_dump(mode="json")
    return remembered(int, key, lambda: padding_values(family, lora))


def _component_bytes(work: Workload, name: str) -> int:
    def count() -> int:
        return sum(parameter.numel() for parameter in work.family.skeleton(name).parameters())

    return remembered(int, ("parameters", work.family.configs[name]), count) * work.stored_dtypes[name].itemsize
