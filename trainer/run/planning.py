"""One plan for all of a run's processes, made for the tightest of them."""

from collections.abc import Callable
from dataclasses import replace

from trainer.errors import DoesNotFit
from trainer.preflight.advice import refusal
from trainer.preflight.levers import LOSSLESS
from trainer.preflight.machine import free_disk
from trainer.preflight.plan import Plan, size_text
from trainer.preflight.planner import make_plan
from trainer.preflight.target import Target
from trainer.preflight.workload import Workload
from trainer.terminal import console, warn

Planner = Callable[[Workload, Target], Plan]

_SHARE_AFTER_RUNNING_OUT = 0.9


def tightest(targets: list[Target]) -> Target:
    smallest = min(targets, key=lambda target: target.budget)
    card = replace(smallest.card, bf16=all(target.card.bf16 for target in targets))
    poorest = min(targets, key=lambda target: target.ram / target.local_processes)
    return Target(card, smallest.budget, poorest.ram, poorest.local_processes)


def first_plan(work: Workload, target: Target, planner: Planner) -> Plan:
    recipe = work.recipe
    cached = sum(path.stat().st_size for path in recipe.cache_folder.glob("*-v*/*"))
    with console.status("Planning"):
        plan = planner(work, replace(target, free_disk=free_disk(recipe.cache_folder) + cached))
    if not plan.fits:
        raise refusal(plan)
    needed = sum(plan.disk.values())
    free = free_disk(recipe.output_dir) + cached
    if plan.disk.get("output", 0) > free:
        raise DoesNotFit(
            f"The disk has {size_text(free)} free, and the run will write about {size_text(needed)}.",
            "Free some space, or choose an output_dir on another disk.",
        )
    if needed > free:
        warn(f"The run writes about {size_text(needed)}, and {size_text(free)} is free. See train.keep_checkpoints.")
    return plan


def smaller_plan(failed: Plan, free_now: int | None, planner: Planner = make_plan) -> Plan:
    """After running out of memory. The keys that change the numbers stay, so the weights come out the same."""
    used = max((need.device_bytes for need in failed.phases.values()), default=failed.target.budget)
    budget = int(_SHARE_AFTER_RUNNING_OUT * min(used, failed.target.budget, free_now or used))
    recipe = failed.work.recipe
    numerics = {key: getattr(failed.settings, key) for key in (*LOSSLESS, "precision")}
    work = replace(failed.work, recipe=recipe.but(memory=recipe.memory.but(**numerics)))
    # Even if it does not fit, the nearest plan is the leanest there is, and worth a try.
    return planner(work, replace(failed.target, budget=budget))
