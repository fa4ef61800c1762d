"""A training run from start to end: the checks, the plan, and another attempt after a setback."""

import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from trainer.data.catalog import read_catalog
from trainer.engine.defaults import with_defaults
from trainer.errors import BadInput, DoesNotFit, Failure
from trainer.memory.compiling import why_no_compiler
from trainer.memory.quantisation import check_bitsandbytes_imports
from trainer.memory.transport import Transport, transport_for
from trainer.models.model import Model
from trainer.models.opening import open_model
from trainer.preflight.allowances import MIB, allocator_budget
from trainer.preflight.data_check import data_lines
from trainer.preflight.display import show_plan
from trainer.preflight.machine import read_gpu
from trainer.preflight.plan import Plan, size_text
from trainer.preflight.planner import make_plan
from trainer.preflight.target import present_target
from trainer.preflight.workload import Workload
from trainer.publish.hub import check_hub, upload
from trainer.publish.trackers import check_trackers
from trainer.recipe.schema import Recipe
from trainer.run import device as devices
from trainer.run.attempt import Attempt
from trainer.run.class_images import refuse_stale_class_images
from trainer.run.folder import RunFolder
from trainer.run.launch import local_processes, own_device
from trainer.run.planning import Planner, first_plan, smaller_plan, tightest
from trainer.run.setbacks import DamagedCache, OutOfMemory, StopSignal, as_setback
from trainer.run.world import World
from trainer.terminal import console, say, warn

_MOST_SETBACKS = 6


def train(
    recipe: Recipe,
    model: Model | None = None,
    planner: Planner = make_plan,
    transports: Callable[[torch.device], Transport] = transport_for,
) -> None:
    device = own_device()
    # Before anything creates a CUDA context, which the allowances count already.
    target = present_target(recipe.memory, device.index, local_processes())
    devices.take(device)
    world, stop, folder = World.join(device), StopSignal(immediate=True), RunFolder(recipe.output_dir)
    console.quiet = console.quiet or not world.is_main
    with ExitStack() as stack:
        stack.enter_context(stop.listening())
        world.on_main(lambda: check_trackers(recipe.logging))
        world.on_main(lambda: check_hub(recipe.hub))
        world.together(check_bitsandbytes_imports)
        model = model or open_model(recipe.model, recipe.base)
        recipe, multiple = with_defaults(recipe, model.family), model.family.pixel_multiple
        world.on_main(lambda: stack.enter_context(folder.claimed()))
        _check_folders_are_shared(recipe, world)
        refuse_stale_class_images(recipe)
        catalog = world.together(lambda: read_catalog(recipe, multiple, remember=world.is_main))
        lines = data_lines(catalog, recipe, model)
        say("\n".join(lines))
        work, target = Workload.of(recipe, model, catalog, world.size), tightest(world.gather(target))
        plan = world.on_main(lambda: first_plan(work, target, planner, folder.earlier_summary().get("memory", {})))
        if plan.phases:
            show_plan(plan, console)
        transport, meter = transports(device), devices.Meter(device)
        plan = _checked_on_device(plan, transport, world)
        stack.enter_context(meter.watching())
        attempt = Attempt(plan, model, catalog, lines, folder, transport, world, meter, stop)
        _persevere(attempt, planner)
        say(f"Done. The results are in {recipe.output_dir}; report.html shows the run.")
        if hub := recipe.hub:
            say(f"Uploaded to {world.on_main(lambda: upload(recipe.output_dir, hub))}")
    world.leave()


def _persevere(attempt: Attempt, planner: Planner) -> None:
    world = attempt.world
    for remaining in reversed(range(_MOST_SETBACKS)):
        plan = attempt.plan
        is_capped = plan.work.recipe.memory.vram != "auto"
        devices.cap_allocator(world.device, allocator_budget(plan.target, world.size), always=is_capped)
        try:
            return attempt.run()
        except Exception as error:
            setback = world.recoverable(error)
            if setback is None:
                _explain_lone_setback(error)
                raise
        devices.release(world.device)
        if isinstance(setback, DamagedCache):
            if not remaining:
                raise Failure("Cache entries keep being damaged.", "Check the disk, or choose another cache_dir.")
            warn("A cache entry is damaged. Checking the caches and encoding again what is wrong.")
            attempt.verify_caches = True
        elif remaining:
            free = _free_memory(plan, world)
            attempt.plan = world.on_main(lambda: smaller_plan(plan, free, planner))  # noqa: B023
            attempt.plan = replace(attempt.plan, settings=attempt.plan.settings.but(compile=plan.settings.compile))
            warn(f"Out of memory. Planning again for {size_text(attempt.plan.target.budget)}, and replaying the step.")
            show_plan(attempt.plan, console)
    raise DoesNotFit(
        "Memory ran out again under every smaller plan. The last checkpoint is intact.",
        "Close other programs that use the GPU, and run the same command. `fitbooth preflight` shows what fits.",
    )


def _explain_lone_setback(error: Exception) -> None:
    setback = as_setback(error)
    if isinstance(setback, OutOfMemory):
        raise DoesNotFit(
            "One process ran out of memory while the others were waiting for it. The last checkpoint is intact.",
            "Run the same command with a lower memory.vram.",
        ) from None
    if setback:
        raise Failure("A cache entry is damaged.", "Delete the cache folder, and run the same command.") from None


def _free_memory(plan: Plan, world: World) -> int | None:
    if world.device.type == "cpu":
        return None
    return min(world.gather(read_gpu(world.device.index).free + plan.target.card.context_mib * MIB))


def _checked_on_device(plan: Plan, transport: Transport, world: World) -> Plan:
    settings = plan.settings
    if plan.work.recipe.optimizer.name == "adamw8bit" or settings.quantize != "none":
        world.together(lambda: devices.check_bitsandbytes(transport))
    reasons = world.gather(why_no_compiler(world.device)) if settings.compile else []
    if reason := next(filter(None, reasons), None):
        warn(f"Training without compiling, which does not work here: {reason}")
        return replace(plan, settings=settings.but(compile=False))
    return plan


def _check_folders_are_shared(recipe: Recipe, world: World) -> None:
    """Caches, class images and checkpoints written by one machine are read by the others."""
    if world.size == local_processes():
        return
    folders = [recipe.output_dir, recipe.cache_folder] + [recipe.class_folder] * bool(recipe.prior)
    name = world.on_main(lambda: f".fitbooth-{uuid.uuid4().hex}")

    def mark(present: bool) -> None:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch() if present else (folder / name).unlink(missing_ok=True)

    world.on_main(lambda: mark(True))
    unseen = world.gather([str(folder) for folder in folders if not (folder.is_dir() and name in os.listdir(folder))])
    world.on_main(lambda: mark(False))
    if folder := next((folder for each in unseen for folder in each), None):
        raise BadInput(f"{folder} is not the same folder on every machine.", "Put it on storage that they all mount.")
