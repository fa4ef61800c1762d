"""A family's job as a real `train`, on the card that it was written for."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.checks.check import Skip
from trainer.data.catalog import read_catalog
from trainer.devices.backend import GIB, MIB
from trainer.devices.cards import typical_card, usable_bytes, with_common_types
from trainer.engine.defaults import with_defaults
from trainer.models.synthetic import known_family, random_model
from trainer.preflight.planning.eight_bits import can_multiply
from trainer.preflight.planning.plan import Plan, size_text
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.planning.target import Target
from trainer.preflight.workload import Workload
from trainer.recipe.reader import build_recipe
from trainer.recipe.schema import Recipe

STEPS = 4
_PICTURES = 2
_LEAST_SHARE_OF_A_BUDGET = 0.9
"""A card with a desktop on it has a little less free than the table says, and still runs its own size's cases."""


def job_recipe(case: Case, folder: Path) -> Recipe:
    """Writes its pictures under `folder`, where the run will go too."""
    pictures, side = folder / "pictures", 64 if case.size else 1024
    pictures.mkdir(parents=True, exist_ok=True)
    for index in range(_PICTURES):
        pixels = np.random.default_rng(index).integers(0, 256, (side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(pictures / f"{index}.bmp")
    defaults: dict[str, Any] = {
        "data": {"sources": [{"images": str(pictures), "prompt": "a sks"}], "buckets": False},
        "train": {"steps": STEPS},
        "samples": {"prompts": ["a"], "steps": 2},
    }
    if case.size:
        defaults["data"] |= {"resolution": 32, "max_text_tokens": 32}
    if "prior" in case.sections:
        defaults["prior"] = {"count": _PICTURES, "steps": 2}
    sections = {**case.sections, **{key: values | case.sections.get(key, {}) for key, values in defaults.items()}}
    return build_recipe({"model": case.architecture, "output_dir": str(folder / "run"), **sections})


def job_workload(case: Case, target: Target) -> Workload:
    """The same that `train` will make."""
    model = random_model(known_family(case.architecture, case.size), stored_dtype(target))
    with tempfile.TemporaryDirectory() as folder:
        recipe = with_defaults(job_recipe(case, Path(folder)), model.family)
        return Workload.of(recipe, model, read_catalog(recipe, model.family.pixel_multiple, remember=False))


def job_target(case: Case, present: Target) -> Target:
    """The table's card of the job's size, with its own context and rates, so that every machine makes the same plan.

    The real card lends it only room for its allocator, and its precision.
    """
    if not can_multiply(present.card, case.matmul):
        raise Skip(f"this card has no {case.matmul} matrix units")
    if present.card.backend.shares_host_memory or case.vram is None:
        return present
    card = with_common_types(typical_card(case.vram), [present.card])
    wanted = usable_bytes(card, case.vram)
    budget = min(wanted, present.budget - (present.card.context_mib - card.context_mib) * MIB)
    if budget < _LEAST_SHARE_OF_A_BUDGET * wanted and not case.size:
        raise Skip(f"it is for a {case.vram:g} GB card, and {size_text(present.budget)} is free")
    ram = min(int(case.ram * GIB), present.ram) if case.ram else present.ram
    return Target(card, budget, ram, is_imitated=True)


def job_plan(case: Case, present: Target) -> Plan:
    """It may not fit. If only this machine is to blame for that, the case is skipped."""
    target = job_target(case, present)
    plan = make_plan(job_workload(case, target), target)
    if plan.shortfall and not _has_all_that_it_asks(case, plan):
        raise Skip(f"on this machine {plan.shortfall}")
    return plan


def _has_all_that_it_asks(case: Case, plan: Plan) -> bool:
    target = plan.target
    if not (target.is_imitated and target.card.bf16 and case.vram):
        return False
    lacks_ram = any(need.host_bytes > target.ram for need in plan.phases.values())
    has_its_ram = target.ram == int(case.ram * GIB) if case.ram else not lacks_ram
    return has_its_ram and target.budget == usable_bytes(target.card, case.vram)
