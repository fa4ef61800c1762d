"""The steps that the benchmark compares, each as a function of no arguments."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from trainer.bench.stock import StockLoop, StockSetting, stock_denoiser
from trainer.devices.device import Device
from trainer.devices.process_group import ProcessGroup
from trainer.devices.transport import Transport
from trainer.engine.rows import stack
from trainer.engine.tuning import ExecutionPath, Tuner
from trainer.models.model import Model
from trainer.preflight.planning.plan import Plan
from trainer.preflight.trace.dry_run import BlankDataset, DryRun, DryTraining
from trainer.run.trial.judging import run_trial
from trainer.run.trial.verdicts import TrialResult

Step = Callable[[], object]
Mode = Callable[[], AbstractContextManager]
"""Entered around whatever makes tensors. Counting at full size passes the tracer's."""


def our_trial(plan: Plan, model: Model, device: Device) -> TrialResult:
    """The trial that a run with this plan would begin with."""
    training, tuner = _our_training(plan, model, device)
    return run_trial(plan, training.trainee, tuner, training.passes(1)[0], ProcessGroup(device))


def our_step(plan: Plan, model: Model, device: Device, path: ExecutionPath) -> tuple[Step, Step | None]:
    """The step of a real run, and the work that one window of precomputed modulation takes beside it."""
    training, tuner = _our_training(plan, model, device)
    tuner.switch(path)
    passes = training.passes(plan.work.passes(plan.settings.micro_batch))
    window = (lambda: training.passes(1)) if training.trainee.networks.modulation else None
    return lambda: training.stepper.take(0, passes), window


def _our_training(plan: Plan, model: Model, device: Device) -> tuple[DryTraining, Tuner]:
    work = plan.work.for_tracing
    train = work.recipe.train.but(steps=steps_per_window(plan))
    work = replace(work, recipe=work.recipe.but(optimizer=plan.work.recipe.optimizer, train=train))
    dry_run = DryRun(model, plan.settings, device.transport())
    training = DryTraining(work, dry_run, ProcessGroup(device), ThreadPoolExecutor(1))
    return training, Tuner(training.trainee, device, work.shapes_vary)


def steps_per_window(plan: Plan) -> int:
    """Fewer than a real run's, so the share charged to each step errs against us."""
    return max(1, 64 // plan.work.rows)


def stock_step(plan: Plan, model: Model, transport: Transport, setting: StockSetting, mode: Mode = nullcontext) -> Step:
    work, dtype = plan.work, plan.settings.dtype
    size, blanks = (work.bucket.width, work.bucket.height), BlankDataset(work, DryRun(model, plan.settings, transport))
    with mode():
        denoiser = stock_denoiser(model, work.recipe.lora, setting, dtype, transport)
        row = blanks.text("", work.family.encoders, ()) | blanks.picture(blanks.draws(0)[0])
        batch = stack(work.family.padded([row | work.family.framing_fields(size, (0, 0), size)] * work.rows), transport)
    loop = StockLoop(work.family, denoiser, dtype)
    return lambda: loop.step(batch)
