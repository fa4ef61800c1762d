"""Looking at the model during training: sample pictures and validation loss. Neither changes a weight."""

from collections.abc import Callable

from torch import Tensor

from trainer.caching.latents import Latents
from trainer.caching.texts import Texts
from trainer.data.catalog import Catalog
from trainer.devices.process_group import ProcessGroup
from trainer.engine.feed import Feed
from trainer.engine.trainee import Trainee
from trainer.engine.vae import Vae
from trainer.engine.validation import validation_loss
from trainer.events import warn
from trainer.models.model import Model
from trainer.preflight.planning.plan import Plan
from trainer.recovery import DamagedCache, StopSignal
from trainer.sampling.pictures import Picture, denoised, save_decoded


class Evaluation:
    def __init__(
        self, plan: Plan, model: Model, trainee: Trainee, texts: Texts, latents: Latents, group: ProcessGroup
    ) -> None:
        self._plan, self._model, self._trainee, self._group = plan, model, trainee, group
        self._texts, self._latents = texts, latents

    def draw(self, pictures: list[Picture], stop: StopSignal) -> list[Picture]:
        """Draws the missing ones, and returns those. A failure only costs the pictures."""
        group = self._group
        missing = group.on_main(lambda: [picture for picture in pictures if not picture.path.exists()])

        def or_skip(draw: Callable[[], None]) -> None:
            try:
                with stop.immediate(True):
                    draw()
            except DamagedCache:
                raise
            except Exception as error:
                warn(f"Samples were skipped: {'out of memory' if group.device.as_recoverable(error) else error}")

        with self._trainee.evaluating():
            if self._plan.settings.shard:
                # Sharded blocks need every process in every pass, so only the decoding is shared out.
                latents = group.share(self._denoise(missing))
                group.together(lambda: or_skip(lambda: self._decode(latents)))
            else:
                group.together(lambda: or_skip(lambda: self._decode(self._denoise(group.share(missing)))))
        return [picture for picture in missing if picture.path.exists()]

    def validation_loss(self, catalog: Catalog, feed: Feed) -> float | None:
        validation = self._plan.work.recipe.validation
        assert validation
        loss = validation_loss(self._trainee, feed, catalog.held_out, validation.timesteps, self._group)
        return loss.item() if loss.isfinite() else None

    def _denoise(self, pictures: list[Picture]) -> list[tuple[Picture, Tensor]]:
        networks, sampling, batch = self._trainee.networks, self._plan.work.samples, self._plan.settings.sample_batch
        references = self._latents.means(self._plan.work.sample_references)
        return list(denoised("Samples", networks, self._texts, pictures, sampling, batch, references))

    def _decode(self, latents: list[tuple[Picture, Tensor]]) -> None:
        if latents:
            vae = Vae.for_samples(self._model, self._plan.settings, self._trainee.networks.transport)
            for picture, latent in latents:
                save_decoded(vae, latent, picture.path, picture.facts(self._plan.work.samples))
