"""Which sample pictures a run has at a step, and under which names."""

from typing import Any

from trainer import run_files
from trainer.engine.sampling import Sampling
from trainer.preflight.planning.plan import Plan
from trainer.preflight.workload import Workload
from trainer.sampling.pictures import Picture
from trainer.seeds import digest
from trainer.store.drawn import is_drawn, place_for
from trainer.store.identity import without_reading
from trainer.store.record import Sample


def wanted_samples(work: Workload) -> list[tuple[str, int, Sampling]]:
    """Each picture's prompt, seed and settings."""
    recipe, wanted = work.recipe, []
    for prompt, sampling in zip(work.sample_prompts, work.prompt_samplings, strict=True):
        first = next(seed for seed in (prompt.seed, recipe.samples.seed, recipe.seed) if seed is not None)
        wanted += [(prompt.text, first + copy, sampling) for copy in range(recipe.samples.count)]
    return wanted


def sample_pictures(plan: Plan, step: int, identity: dict[str, Any], recorded: list[Sample]) -> list[Picture]:
    """A path that exists holds the right picture. The others are still to be drawn."""
    recipe, settings = plan.work.recipe, plan.settings
    known = {
        (each.prompt, each.seed, digest(each.sampling)): recipe.output_dir / each.name
        for each in recorded
        if each.step == step
    }
    # A picture that is not on record may be from a launch that was killed, and had other weights at this step.
    weights: tuple = (
        without_reading(identity),
        recipe.train.steps,
        settings.precision,
        settings.quantize,
        settings.master_weights,
    )
    if settings.matmul != "exact":
        weights += (settings.matmul,)
    pictures = []
    for index, (prompt, seed, sampling) in enumerate(wanted_samples(plan.work)):
        path = known.get((prompt, seed, digest(sampling.facts())))
        if path is None or not is_drawn(path, prompt, seed):
            number, copy = divmod(index, recipe.samples.count)
            name = f"{number:02}-{copy}-{digest(weights, sampling, prompt, seed)[:6]}.png"
            path = place_for(run_files.sample_folder(recipe.output_dir, step) / name, prompt, seed)
        pictures.append(Picture(path, prompt, seed, sampling))
    return pictures
