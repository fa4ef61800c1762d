"""The training loop."""

import time
from dataclasses import dataclass
from typing import Any

from trainer.data.catalog import Catalog
from trainer.engine.trainee import Trainee
from trainer.preflight.plan import Plan
from trainer.run.device import Meter, release
from trainer.run.evaluation import Evaluation, sample_pictures
from trainer.run.feed import Feed
from trainer.run.journal import Journal
from trainer.run.outputs import Outputs
from trainer.run.setbacks import Stopped, StopSignal
from trainer.run.stepper import Stepper
from trainer.run.stream_check import check_streaming
from trainer.run.world import World
from trainer.terminal import progress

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
    world: World
    saved_step: int

    def run(self, has_outputs: bool) -> None:
        """On a stop or a setback, saves the step reached if the weights are whole, and raises it."""
        problem: Exception | None = None
        with self.stop.immediate(False):
            try:
                self._train(has_outputs)
            except Exception as error:
                problem = Stopped() if isinstance(error, Stopped) else self.world.recoverable(error)
                if problem is None:
                    raise
            if problem:
                release(self.world.device)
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
                values = self._step(step, is_first=step == first + 1)
                try:
                    if recipe.validation and (saves or step % (recipe.validation.every or steps) == 0):
                        values["validation_loss"] = self.evaluation.validation_loss(self.catalog, self.feed)
                finally:
                    self.journal.record(step, values)
                advance(note=f"loss {values['loss'] or float('nan'):.4f}  lr {values['lr']:.2e}")
                if saves:
                    self._save(step)
                elif time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.outputs.in_background(lambda: self.journal.publish("running"))
                self.outputs.poll()
                if step < steps:
                    if any(self.world.gather(self.stop.received)):
                        raise Stopped()
                    if step % recipe.samples.every == 0:
                        self._sample(step)
        if not has_outputs:
            with self.meter.phase("save"):
                self.outputs.finish(steps)
        self._sample(steps)
        self.outputs.wait()

    def _step(self, step: int, is_first: bool) -> dict[str, float | None]:
        with self.meter.phase("train"):
            started = time.perf_counter()
            passes = self.world.together(lambda: self.feed.passes(step - 1))
            if is_first:
                self.world.together(lambda: check_streaming(self.trainee, passes[0]))
            outcome = self.stepper.take(step - 1, passes)
            seconds = time.perf_counter() - started
        return {"loss": outcome.loss, "lr": outcome.rate, "seconds": seconds, "grad_norm": outcome.grad_norm}

    def _save(self, step: int) -> None:
        with self.meter.phase("save"):
            self.outputs.checkpoint(step, self.stepper.scalars, self.journal)
        self.saved_step = step

    def _sample(self, step: int) -> None:
        if pictures := sample_pictures(self.plan, step, self.identity):
            with self.meter.phase("sample"):
                drawn = self.evaluation.draw(pictures, self.stop)
            release(self.world.device)
            self.journal.show(step, drawn)
            self.outputs.in_background(lambda: self.journal.publish("running"))
