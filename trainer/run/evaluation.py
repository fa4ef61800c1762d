"""Looking at the model during training: sample pictures and validation loss. Neither changes a weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.data.catalog import Catalog
from trainer.data.stream import Draw
from trainer.engine.trainee import Trainee
from trainer.engine.vae import Vae
from trainer.models.model import Model
from trainer.preflight.plan import Plan
from trainer.run.feed import Feed
from trainer.run.pictures import Picture, denoised, save_decoded
from trainer.run.setbacks import DamagedCache, StopSignal, as_setback
from trainer.run.stepper import Passes
from trainer.run.texts import Texts
from trainer.run.world import World
from trainer.seeds import derive_seed, digest
from trainer.terminal import warn

_VALIDATION_ROWS_AT_ONCE = 64


def sample_pictures(plan: Plan, step: int, identity: object) -> list[Picture]:
    """Names carry a digest of the settings, so that new prompts never overwrite old pictures."""
    recipe, sampling = plan.work.recipe, plan.work.samples
    first_seed = recipe.seed if recipe.samples.seed is None else recipe.samples.seed
    folder = recipe.output_dir / "samples" / f"step-{step:06}"
    return [
        Picture(
            folder / f"{index:02}-{copy}-{digest(identity, sampling, prompt, first_seed)[:6]}.png",
            prompt,
            first_seed + copy,
        )
        for index, prompt in enumerate(recipe.samples.prompts)
        for copy in range(recipe.samples.count)
    ]


class Evaluation:
    def __init__(self, plan: Plan, model: Model, trainee: Trainee, texts: Texts, world: World) -> None:
        self._plan, self._model, self._trainee, self._texts, self._world = plan, model, trainee, texts, world

    def draw(self, pictures: list[Picture], stop: StopSignal) -> dict[str, Path]:
        """Draws the missing ones, and returns them by label. A failure only costs the pictures."""
        world = self._world
        missing = world.on_main(lambda: [picture for picture in pictures if not picture.path.exists()])

        def or_skip(draw: Callable[[], None]) -> None:
            try:
                with stop.immediate(True):
                    draw()
            except DamagedCache:
                raise
            except Exception as error:
                warn(f"Samples were skipped: {'out of memory' if as_setback(error) else error}")

        with self._evaluating():
            if self._plan.settings.shard:
                # Sharded blocks need every process in every pass, so only the decoding is shared out.
                latents = world.share(self._denoise(missing))
                world.together(lambda: or_skip(lambda: self._decode(latents)))
            else:
                world.together(lambda: or_skip(lambda: self._decode(self._denoise(world.share(missing)))))
        return {f"{each.prompt} (seed {each.seed})": each.path for each in missing if each.path.exists()}

    def validation_loss(self, catalog: Catalog, feed: Feed) -> float | None:
        """The mean over held-out pictures and evenly spread noise levels, with the same noise every time."""
        recipe = self._plan.work.recipe
        levels = recipe.validation.timesteps if recipe.validation else 0
        weight = 1 / (len(catalog.held_out) * levels)
        rows = [(example, level) for example in catalog.held_out for level in range(levels)]
        draws = [
            Draw(e, e.caption, False, None, weight, derive_seed("validation", e.digest, level)) for e, level in rows
        ]
        quantiles = [(level + 0.5) / levels for _, level in rows]
        total = torch.zeros((), device=self._world.device)

        def add(passes: Passes) -> None:
            for batch in passes:
                total.add_(self._trainee.loss(batch))

        with self._evaluating():
            for start in range(0, len(rows), _VALIDATION_ROWS_AT_ONCE):
                part = slice(start, start + _VALIDATION_ROWS_AT_ONCE)
                passes = self._world.together(partial(feed.fixed_passes, draws[part], quantiles[part]))
                add(passes) if self._plan.settings.shard else self._world.together(partial(add, passes))
        self._world.add_up([total])
        return total.item() if total.isfinite() else None

    def _denoise(self, pictures: list[Picture]) -> list[tuple[Picture, Tensor]]:
        networks, sampling, batch = self._trainee.networks, self._plan.work.samples, self._plan.settings.sample_batch
        return list(denoised("Samples", networks, self._texts, pictures, sampling, batch))

    def _decode(self, latents: list[tuple[Picture, Tensor]]) -> None:
        if latents:
            vae = Vae.for_samples(self._model, self._plan.settings, self._trainee.networks.transport)
            for picture, latent in latents:
                save_decoded(vae, latent, picture.path, picture.facts(self._plan.work.samples))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._trainee.set_training(False)
        try:
            with torch.no_grad(), self._trainee.updater.averaged():
                yield
        finally:
            self._trainee.set_training(True)
