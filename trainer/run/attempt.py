"""One go at a run under one plan: each phase in turn, each freeing what it loaded."""

from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.data.catalog import Catalog, read_catalog
from trainer.data.stream import RowStream
from trainer.engine.defaults import text_options
from trainer.engine.trainee import Trainee
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.preflight.plan import Plan
from trainer.run.class_images import generate_class_images
from trainer.run.device import Meter
from trainer.run.evaluation import Evaluation, sample_pictures
from trainer.run.feed import Feed
from trainer.run.folder import Progress, RunFolder
from trainer.run.identity import identity_of
from trainer.run.journal import Journal
from trainer.run.latents import Latents
from trainer.run.loop import Loop
from trainer.run.outputs import Outputs
from trainer.run.setbacks import StopSignal
from trainer.run.stepper import Stepper
from trainer.run.texts import Texts
from trainer.run.world import World
from trainer.terminal import say


@dataclass
class Attempt:
    plan: Plan
    model: Model
    catalog: Catalog
    data_lines: list[str]
    folder: RunFolder
    transport: Transport
    world: World
    meter: Meter
    stop: StopSignal
    verify_caches: bool = False

    def run(self) -> None:
        work, world = self.plan.work, self.world
        recipe = work.recipe
        identity, progress = self._progress()
        if self.catalog.missing_priors:
            with self.meter.phase("class_images"):
                generate_class_images(self.plan, self.model, self.catalog.missing_priors, self.transport, world)
            self.catalog = read_catalog(recipe, work.family.pixel_multiple, remember=world.is_main)
            identity, progress = self._progress()
        checkpoint, steps = progress.checkpoint, recipe.train.steps
        if progress.is_finished:
            pictures = sample_pictures(self.plan, steps, identity)
            is_complete = world.on_main(lambda: self.folder.is_published() and all(p.path.exists() for p in pictures))
            if checkpoint is None or checkpoint.step < steps or is_complete:
                say(f"This run has already finished its {steps} steps. Raise train.steps to go on.")
                return
        texts, latents = self._encode()
        first = checkpoint.step if checkpoint else 0
        if checkpoint:
            say(f"Resuming from step {first}.")
        elif (self.folder.path / "metrics.jsonl").exists():
            say("The earlier attempt left no checkpoint. Starting from step 0, with new metrics.")
        world.on_main(lambda: self.folder.mark_published(False))
        with closing(Journal(self.plan, self.meter, self.data_lines, first, world.is_main)) as journal:
            journal.publish("running")
            try:
                self._train(texts, latents, identity, progress, journal)
            except BaseException:
                with suppress(OSError):  # the cause may be a full disk
                    journal.publish("stopped")
                raise
            journal.publish("finished")
        world.on_main(lambda: self.folder.mark_published(True))

    def _progress(self) -> tuple[dict[str, Any], Progress]:
        work = self.plan.work
        identity = self.world.on_main(lambda: identity_of(work.recipe, self.model, self.catalog, work.start))
        return identity, self.world.on_main(lambda: self.folder.progress(identity, work.recipe.train.steps))

    def _encode(self) -> tuple[Texts, Latents]:
        work, settings, catalog = self.plan.work, self.plan.settings, self.catalog
        recipe = work.recipe
        texts = Texts(self.model, text_options(recipe.data), settings, recipe.cache_folder, work.start)
        latents = Latents(self.model, recipe.data, settings, recipe.cache_folder)
        if settings.cache_text:
            negative = work.samples.encoded_negative(work.family) if work.sample_count else None
            captions = (
                RowStream(recipe, catalog).captions() + recipe.samples.prompts + [negative] * (negative is not None)
            )
            with self.meter.phase("encode_text"):
                texts.encode(work.frozen_encoders, captions, self.transport, self.world, self.verify_caches)  # type: ignore[arg-type]
        if settings.cache_latents:
            flips = (False, True) if recipe.data.flip else (False,)
            views = [(example, flip) for example in catalog.subjects + catalog.priors for flip in flips]
            views += [(example, False) for example in catalog.held_out]
            with self.meter.phase("encode_images"):
                latents.encode(views, self.transport, self.world, self.verify_caches)
        return texts, latents

    def _train(
        self, texts: Texts, latents: Latents, identity: dict[str, Any], progress: Progress, journal: Journal
    ) -> None:
        plan, world, model = self.plan, self.world, self.model
        recipe, settings = plan.work.recipe, plan.settings
        say(f"Loading {model.family.title}.")
        with self.meter.phase("load"):
            trainee = world.together(lambda: Trainee(model, recipe, settings, self.transport, plan.work.start))
            stepper = Stepper(trainee, recipe, settings, world, self.stop)
            if progress.checkpoint:
                world.together(partial(progress.checkpoint.restore, trainee.state()))
                stepper.restore(progress.checkpoint.scalars)
        evaluation = Evaluation(plan, model, trainee, texts, world)
        with (
            closing(Feed(recipe, self.catalog, trainee.networks, texts, latents, settings, world)) as feed,
            closing(Outputs(recipe, model, trainee, self.folder, identity, world)) as outputs,
        ):
            parts = trainee, feed, stepper, evaluation, outputs, journal, self.meter, self.stop, world
            Loop(plan, self.catalog, identity, *parts, saved_step=journal.step).run(progress.is_finished)
