"""When nothing fits: the smallest changes to the recipe that would, each confirmed by a trace."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer.data.buckets import square_bucket
from trainer.devices.backend import GIB
from trainer.engine.defaults import training_side
from trainer.errors import BadInput, DoesNotFit
from trainer.events import say
from trainer.preflight.planning.calibration import records_folder, without_records
from trainer.preflight.planning.options import pinned
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.workload import Workload

Change = dict[str, Any]
"""Recipe keys, as overrides name them, with their new values."""

_MOST_SUGGESTIONS = 2


def refusal(plan: Plan, suggestions: list[str] | None = None) -> DoesNotFit:
    suggestions = suggest(plan) if suggestions is None else suggestions
    remedy = "\n  ".join(["Any one of these would fit:", *suggestions]) if suggestions else ""
    return DoesNotFit(f"This does not fit: {plan.shortfall}.", remedy)


def suggest(plan: Plan) -> list[str]:
    """Single changes, mildest first. If none is enough, as few together as are."""
    say("Looking for changes that would fit. Each is planned in turn, which can take a few minutes.")
    work, changes = plan.work, list(_changes(plan.work))
    found: list[Change] = []
    for change in changes:
        is_new = not any(change.keys() == other.keys() for other in found)
        if len(found) < _MOST_SUGGESTIONS and is_new and _fits(work, change, plan):
            found.append(change)
    if not found:
        together = {key: value for change in changes for key, value in change.items()}
        if _fits(work, together, plan):
            for key in reversed(list(together)):
                fewer = {other: value for other, value in together.items() if other != key}
                together = fewer if fewer and _fits(work, fewer, plan) else together
            found.append(together)
    lines = [" ".join(f"{key}={_typed(value)}" for key, value in change.items()) for change in found]
    device = max(need.device_bytes for need in plan.phases.values())
    host = max(need.host_bytes for need in plan.phases.values())
    room = []
    if device > plan.target.budget:
        room.append(f"{_gib(device)} GiB free on the card")
    if host > plan.target.ram:
        room.append(f"{_gib(host)} GiB of free RAM")
    return [*_forgetting_records(plan), *lines, " and ".join(room)]


def _forgetting_records(plan: Plan) -> list[str]:
    """A run beside another program can leave a figure that is too high."""
    card = plan.target.card
    if not card.calibration.observations or (unrecorded := without_records(card)) == card:
        return []
    if not make_plan(plan.work, replace(plan.target, card=unrecorded), confirm_misfit=False).fits:
        return []
    return [f"Deleting {records_folder(card)}, if the earlier runs that it records took more memory than this will"]


def _changes(work: Workload) -> Iterator[Change]:
    recipe, family = work.recipe, work.family
    pins = {f"memory.{key}": "auto" for key in pinned(work)}
    if len(pins) <= 4:
        yield from ({key: "auto"} for key in pins)
    if len(pins) > 1:
        yield pins
    if recipe.optimizer.name != "adamw8bit":
        rates = {"optimizer.lr": None, "optimizer.text_encoder_lr": None} if recipe.optimizer.name == "prodigy" else {}
        yield {"optimizer.name": "adamw8bit", **rates}
    if recipe.method == "full":
        if work.processes > 1 and recipe.optimizer.name == "adamw8bit":
            yield {"optimizer.name": "adamw"}
        stepping: Change = {"optimizer.max_grad_norm": 0} if recipe.optimizer.max_grad_norm else {}
        stepping |= {"data.buckets": False} if work.accumulates(work.rows) else {}
        if stepping:
            yield stepping
        if recipe.train.batch_size > 1:
            yield {**stepping, "train.batch_size": 1}
    for key, value, milder in (
        ("data.random_crop", recipe.data.random_crop, False),
        ("train.ema", recipe.train.ema, None),
        ("train.text_encoder", recipe.train.text_encoder, False),
        ("samples.size", recipe.samples.size, None),
    ):
        if value:
            yield {key: milder}
    if recipe.method == "full":
        yield {"method": "lora"}
    elif recipe.lora.rank > 16 and not work.start:
        yield {"lora.rank": 16}
    side = training_side(recipe.data, family)
    for smaller in (side * 3 // 4, side // 2, side // 4):
        if smaller >= 2 * family.pixel_multiple:
            yield {"data.resolution": smaller - smaller % family.pixel_multiple}


def _fits(work: Workload, change: Change, plan: Plan) -> bool:
    recipe = work.recipe
    for key, value in change.items():
        section, _, name = key.rpartition(".")
        recipe = recipe.but(**{section: getattr(recipe, section).but(**{name: value})} if section else {name: value})
    changed = replace(work, recipe=recipe, mixes_buckets=work.mixes_buckets and recipe.data.buckets)
    if change.keys() & {"data.resolution", "data.buckets"}:
        changed = replace(
            changed, bucket=square_bucket(training_side(recipe.data, work.family), work.family.pixel_multiple)
        )
    try:
        return make_plan(changed, plan.target, confirm_misfit=False).fits
    except BadInput:
        return False


def _typed(value: Any) -> str:
    return "null" if value is None else str(value).lower()


def _gib(nbytes: int) -> str:
    return f"{math.ceil(nbytes / GIB * 100) / 100:g}"
