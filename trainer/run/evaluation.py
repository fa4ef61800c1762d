"""Looking at the model during training: sample pictures and validation loss. Neither changes a weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trainer.data.catalog import Catalog
from trainer.data.stream import Draw
from trainer.engine.trainee import Trainee
from trainer.engine.vae import Vae
from trainer.models.model import Model
from trainer.preflight.plan import Plan
from trainer.run.feed import Feed
from trainer.run.pictures import Picture, denoised, save_decoded
from trainer.run.setbacks import DamagedCache, Stopped, as_setback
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

    def draw(self, pictures: list[Picture]) -> dict[str, Path]:
        """Draws the missing ones, and returns them by label. A failure only costs the pictures."""
        world, is_sharded = self._world, self._plan.settings.shard
        missing = world.on_main(lambda: [picture for picture in pictures if not picture.path.exists()])

        def attempt() -> None:
            try:
                self._draw(missing if is_sharded else world.share(missing))
            except (Stopped, DamagedCache):
                raise
            except Exception as error:
                if is_sharded and not self._has_left_collectives:
                    raise
                warn(f"Samples were skipped: {'out of memory' if as_setback(error) else error}")

        world.together(attempt)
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

        def add() -> None:
            for start in range(0, len(rows), _VALIDATION_ROWS_AT_ONCE):
                part = slice(start, start + _VALIDATION_ROWS_AT_ONCE)
                for batch in feed.fixed_passes(draws[part], quantiles[part]):
                    total.add_(self._trainee.loss(batch))

        with self._evaluating():
            add() if self._plan.settings.shard else self._world.together(add)
        self._world.add_up([total])
        return total.item() if total.isfinite() else None

    def _draw(self, pictures: list[Picture]) -> None:
        networks, settings, sampling = self._trainee.networks, self._plan.settings, self._plan.work.samples
        self._has_left_collectives = False
        if not pictures:
            return
        with self._evaluating():
            latents = list(denoised("Samples", networks, self._texts, pictures, sampling, settings.sample_batch))
        self._has_left_collectives = True
        vae = Vae.for_samples(self._model, settings, networks.transport)
        for picture, latent in self._world.share(latents) if settings.shard else latents:
            save_decoded(vae, latent, picture.path, picture.facts(sampling))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._trainee.set_training(False)
        try:
            with torch.no_grad(), self._trainee.updater.averaged():
                yield
        finally:
            self._trainee.set_training(True)
