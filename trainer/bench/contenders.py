"""The two steps that the benchmark compares, each as a function of no arguments."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from trainer.bench.stock import StockLoop, StockSetting, stock_denoiser
from trainer.engine.rows import stack
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.preflight.plan import Plan
from trainer.preflight.rehearsal import Rehearsal
from trainer.run.setbacks import StopSignal
from trainer.run.stepper import Stepper
from trainer.run.world import World

Step = Callable[[], object]
Mode = Callable[[], AbstractContextManager]
"""Entered around whatever makes tensors. Counting at full size passes the tracer's."""


def our_step(plan: Plan, model: Model, transport: Transport, mode: Mode = nullcontext) -> tuple[Step, Step | None]:
    """The step of a real run, and the work that one window of precomputed modulation takes beside it."""
    recipe, settings = plan.work.recipe, plan.settings
    rehearsal = Rehearsal(plan.work, settings, model, transport)
    with mode():
        trainee = rehearsal.load()
        passes = rehearsal.passes(trainee, plan.work.passes(settings.micro_batch))
    stepper, networks = Stepper(trainee, recipe, settings, World(transport.device), StopSignal(False)), trainee.networks
    if networks.modulation is None:
        return lambda: stepper.take(0, passes), None
    window = [passes[0][0]] * plan.work.rows * steps_per_window(plan)
    return lambda: stepper.take(0, passes), lambda: networks.modulation_table(window, recipe.train.guidance)


def steps_per_window(plan: Plan) -> int:
    """Fewer than a real run's on Flux.1, so the share charged to each step errs against us."""
    return max(1, 64 // plan.work.rows)


def stock_step(plan: Plan, model: Model, transport: Transport, setting: StockSetting, mode: Mode = nullcontext) -> Step:
    dtype = plan.settings.dtype
    with mode():
        denoiser = stock_denoiser(model, plan.work.recipe.lora, setting, dtype, transport)
        batch = stack([Rehearsal(plan.work, plan.settings, model, transport).row([])] * plan.work.rows, transport)
    loop = StockLoop(denoiser, dtype)
    return lambda: loop.step(batch)
