"""A report's heading, and holding today's predictions to the peaks in an earlier one."""

import importlib.metadata
import platform
from typing import Any

import torch

import trainer
from trainer.bench.cases import Case
from trainer.bench.checks.check import Facts
from trainer.bench.checks.jobs import job_workload
from trainer.bench.checks.plans import predicted_bytes, shortfalls_of
from trainer.devices.backend import GIB
from trainer.devices.cards import named_card
from trainer.devices.device import Peak
from trainer.devices.environment import has_expandable_segments
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.planning.target import Target

_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "bitsandbytes")
_AMPLE = 4096 * GIB


def new_report(present: Target) -> dict[str, Any]:
    installed = {each.name: each.version for name in _LIBRARIES for each in importlib.metadata.distributions(name=name)}
    return {
        "format": 1,
        "device": present.card.name,
        "is_gpu": not present.card.backend.shares_host_memory,
        "free_gib": round(present.budget / GIB, 1),
        "free_ram_gib": round(present.ram / GIB),
        "system": platform.system(),
        "threads": torch.get_num_threads(),
        "expandable_segments": has_expandable_segments(),
        "versions": {"fitbooth": trainer.__version__, "python": platform.python_version(), **installed},
    }


def replayable(report: dict[str, Any]) -> dict[str, Facts]:
    """The checks whose peaks are all of one plan. One that failed by its prediction counts too."""
    return {name: facts for name, facts in report["checks"].items() if facts.get("phases") and not facts["replans"]}


def replay(facts: Facts) -> list[str]:
    """Where today's prediction for that job, under the settings that it ran with, is below what it took."""
    target = Target(named_card(facts["card"]), _AMPLE, _AMPLE)
    work = job_workload(Case(**facts["job"]), target).with_memory(**facts["settings"])
    measured = {name: Peak(**phase["measured"]) for name, phase in facts["phases"].items()}
    return shortfalls_of(predicted_bytes(make_plan(work, target)), measured)
