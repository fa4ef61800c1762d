"""The training loop."""

import time
from dataclasses import dataclass
from typing import Any

from trainer.data.catalog import Catalog
from trainer.devices.process_group import ProcessGroup
from trainer.engine.feed import Feed
from trainer.engine.step import Stepper
from trainer.engine.trainee import Trainee
from trainer.events import progress
from trainer.preflight.planning.plan import Plan
from trainer.recovery import Stopped, StopSignal
from trainer.run.evaluation import Evaluation
from trainer.run.journal import Journal
from trainer.run.meter import Meter
from trainer.run.outputs import Outputs
from trainer.run.samples import sample_pictures

_SECONDS_BETWEEN_REPORTS = 60


@dataclass
class Loop:
    plan: Plan
    catalog: Catalog
    identity: dict[str, Any]
    trainee: Trainee
    feed: Feed
    stepper: Stepper
    evaluation: Evaluation
    outputs: Outputs
    journal: Journal
    meter: Meter
    stop: StopSignal
    group: ProcessGroup
    saved_step: int

    def run(self, has_outputs: bool) -> None:
        """On a stop or a recoverable error, saves the step reached if the weights are whole, and raises it."""
        problem: Exception | None = None
        with self.stop.immediate(False):
            try:
                self._train(has_outputs)
            except Exception as error:
                problem = Stopped() if isinstance(error, Stopped) else self.group.recoverable(error)
                if problem is None:
                    raise
            if problem:
                self.group.device.release()
                if self.stepper.weights_are_whole and self.journal.step > self.saved_step:
                    self._save(self.journal.step)
                self.outputs.wait()
                if isinstance(problem, Stopped) and self.saved_step:
                    raise Stopped(f"Stopped. Step {self.saved_step} is saved.")
                raise problem

    def _train(self, has_outputs: bool) -> None:
        recipe, first = self.plan.work.recipe, self.journal.step
        steps, reported = recipe.train.steps, time.monotonic()
        if first < steps and first % recipe.samples.every == 0:
            self._sample(first)
        with progress("Training", steps, first) as advance:
            for step in range(first + 1, steps + 1):
                saves = step % recipe.train.save_every == 0 or step == steps
                values = self._step(step)
                try:
                    if recipe.validation and (saves or step % (recipe.validation.every or steps) == 0):
                        values["validation_loss"] = self.evaluation.validation_loss(self.catalog, self.feed)
                finally:
                    self.journal.record(step, values)
                advance(note=self._note(step, values))
                if saves:
                    self._save(step)
                elif time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.outputs.in_background(lambda: self.journal.publish("running"))
                self.outputs.poll()
                if step < steps:
                    if any(self.group.gather(self.stop.received)):
                        raise Stopped()
                    if step % recipe.samples.every == 0:
                        self._sample(step)
        if not has_outputs:
            with self.meter.phase("save"):
                self.outputs.finish(steps)
        self._sample(steps)
        self.outputs.wait()

    def _step(self, step: int) -> dict[str, float | None]:
        with self.meter.phase("train"):
            started = time.perf_counter()
            passes = self.feed.evened(self.group.together(lambda: self.feed.passes(step - 1)))
            outcome = self.stepper.take(step - 1, passes)
            seconds = time.perf_counter() - started
        return {"loss": outcome.loss, "lr": outcome.rate, "seconds": seconds, "grad_norm": outcome.grad_norm}

    def _note(self, step: int, values: dict[str, float | None]) -> str:
        epoch, epochs = self.journal.epoch_at(step), self.journal.epoch_at(self.plan.work.recipe.train.steps)
        loss = values["loss"] or float("nan")
        return f"epoch {epoch}/{epochs}  {values['seconds']:.2f} s/step  loss {loss:.4f}  lr {values['lr']:.2e}"

    def _save(self, step: int) -> None:
        with self.meter.phase("save"):
            self.outputs.checkpoint(step, self.stepper.scalars, self.journal)
        self.saved_step = step

    def _sample(self, step: int) -> None:
        if self.plan.work.sample_count:
            pictures = self.group.on_main(lambda: sample_pictures(self.plan, step, self.identity, self.journal.samples))
            with self.meter.phase("sample"):
                drawn = self.evaluation.draw(pictures, self.stop)
            self.group.device.release()
            self.journal.record_samples(step, pictures)
            self.journal.show(step, drawn)
            self.outputs.in_background(lambda: self.journal.publish("running"))
