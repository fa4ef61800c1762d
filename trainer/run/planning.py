"""One plan for all of a run's processes, made for the tightest of them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer.errors import BadInput, DoesNotFit
from trainer.preflight.advice import refusal
from trainer.preflight.levers import LOSSLESS, pinned
from trainer.preflight.machine import free_disk
from trainer.preflight.plan import Plan, size_text
from trainer.preflight.planner import make_plan
from trainer.preflight.target import Target
from trainer.preflight.workload import Workload
from trainer.terminal import console, warn

Planner = Callable[[Workload, Target], Plan]

_SHARE_AFTER_RUNNING_OUT = 0.9
_NUMERICS = (*LOSSLESS, "precision")


def tightest(targets: list[Target]) -> Target:
    smallest = min(targets, key=lambda target: target.budget)
    card = replace(smallest.card, bf16=all(target.card.bf16 for target in targets))
    poorest = min(targets, key=lambda target: target.ram / target.local_processes)
    return Target(card, smallest.budget, poorest.ram, poorest.local_processes)


def first_plan(work: Workload, target: Target, planner: Planner, earlier: Mapping[str, Any]) -> Plan:
    """`earlier` is the `memory` section that a resumed run has had so far."""
    recipe = work.recipe
    cached = sum(path.stat().st_size for path in recipe.cache_folder.glob("*-v*/*"))
    with console.status("Planning"):
        plan = planner(work, replace(target, free_disk=free_disk(recipe.cache_folder) + cached))
        plan = _with_earlier_numerics(plan, earlier, planner)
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
    work = failed.work.with_memory(**{key: getattr(failed.settings, key) for key in _NUMERICS})
    plan = planner(work, replace(failed.target, budget=budget))
    # If nothing fits, the nearest plan is the leanest there is. It gets a try, without a cap that it could not meet.
    return plan if plan.fits else replace(plan, target=failed.target)


def _with_earlier_numerics(plan: Plan, earlier: Mapping[str, Any], planner: Planner) -> Plan:
    """What happens to be free at a resume must not change what is learned."""
    kept = {key: earlier[key] for key in _NUMERICS if key in earlier and key not in pinned(plan.work)}
    differing = " ".join(f"{k}={str(value).lower()}" for k, value in kept.items() if value != getattr(plan.settings, k))
    if not differing:
        return plan
    with suppress(BadInput):  # this card may lack the earlier precision
        if (same := planner(plan.work.with_memory(**kept), plan.target)).fits:
            return replace(same, notes=[*same.notes, f"The run keeps {differing}, unless the recipe sets otherwise."])
    warn(f"The run had {differing} so far, which does not work here. The remaining steps' numbers will differ.")
    return plan
