"""Small runs that must end with the same weights, whatever is done to them on the way."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from trainer.bench.cases import Case
from trainer.bench.checks.check import Facts, Machine, judged
from trainer.bench.checks.jobs import job_recipe
from trainer.bench.watching import Watched, watching
from trainer.devices.backend import MIB
from trainer.devices.device import Device
from trainer.devices.launch import gpus
from trainer.events import Listener, listening
from trainer.families.base import Family
from trainer.formats.lora_files import read_lora
from trainer.models.opening import open_model
from trainer.models.synthetic import known_family, random_model
from trainer.preflight.planning.planner import make_plan, untraced_plan
from trainer.run.meter import PhaseStarted
from trainer.run.planning import Planner
from trainer.run.training import train
from trainer.run_files import MODEL

_STEPS, _SAVED_STEP, _DISTURBED_STEP = 6, 2, 4
_MOST_DIFFERENCE = 0.01
"""A GPU adds in no fixed order, so equal runs differ by rounding."""
_LEAN = {"streamed_blocks": "all", "checkpointing": 3, "offload_activations": True, "precompute_modulation": True}
_LEFT_FOR_SAVING = 8 * MIB


def small_case(architecture: str) -> Case:
    # With Adam's usual epsilon, a gradient that is zero but for rounding takes a full-size step either way.
    optimizer = {"name": "adamw", "lr": 1e-2, "eps": 1e-4}
    sections = {"train": {"steps": _STEPS}, "optimizer": optimizer, "memory": {"precision": "fp32"}}
    return Case("small", architecture, sections=sections, size="tiny")


def check_exact_settings(case: Case, machine: Machine) -> Facts:
    """With real overlapped copies where there is a GPU. A run that had to do without them fails."""
    plain, _ = _learned(case, machine, "plain")
    lean, watched = _learned(case.but(memory=_LEAN | {"keep_attention": True}), machine, "lean")
    return _same_weights(plain, lean, _about_overlapped_copies(watched))


def check_streamed_training(case: Case, machine: Machine) -> Facts:
    """A full fine-tune, updated in backward and after it, with real copies both ways where there is a GPU."""
    case = replace(case, sections={**case.sections, "method": "full"}).but(optimizer={"max_grad_norm": 0})
    plain, _ = _learned(case, machine, "resident")
    found, problems = [], []
    for in_backward in (True, False):
        memory = {"streamed_blocks": "all", "checkpointing": 3, "step_in_backward": in_backward}
        streamed, watched = _learned(case.but(memory=memory), machine, f"streamed-{in_backward}")
        found.append(streamed)
        problems += _about_overlapped_copies(watched)
    return _same_weights(plain.repeat(len(found)), torch.cat(found), problems)


def train_until_killed(case: Case, machine: Machine) -> None:
    with listening(_at_step(_DISTURBED_STEP + 1, psutil.Process().kill)):
        _learned(case.but(train={"save_every": _SAVED_STEP}), machine, "killed")


def check_resuming(case: Case, machine: Machine) -> Facts:
    resumed, watched = _learned(case.but(train={"save_every": _SAVED_STEP}), machine, "killed")
    problems = []
    if not 0 < watched.steps < _STEPS:
        problems.append(f"the second launch took {watched.steps} of {_STEPS} steps, so it resumed nothing")
    return _same_weights(_learned(case, machine, "whole")[0], resumed, problems) | {"steps_redone": watched.steps}


def check_recovery(case: Case, machine: Machine) -> Facts:
    whole, _ = _learned(case, machine, "whole")  # first, since a cap outlasts its run
    with listening(_at_step(_DISTURBED_STEP, lambda: _take_memory_away(machine.device))):
        recovered, watched = _learned(case, machine, "disturbed", make_plan)
    problems = []
    if len(watched.plans) < 2:
        problems.append("the run never ran out of memory, so nothing was shown")
    facts = _same_weights(whole, recovered, problems)
    return facts | {"is_simulated": not machine.device.backend.keeps_count, "replans": len(watched.plans) - 1}


def check_own_gpu(case: Case, machine: Machine) -> Facts:
    """A whole run on the second card takes nothing on any other."""
    os.environ["LOCAL_RANK"] = "1"
    _learned(case.but(memory=_LEAN), machine, "second")
    used = [index for index, card in enumerate(gpus()) if card.is_in_use()]
    return judged([] if used == [1] else [f"a run on card 1 used cards {used}"], cards_in_use=used)


def _about_overlapped_copies(watched: Watched) -> list[str]:
    return [text for text in watched.warnings if "overlapped copies" in text]


def _take_memory_away(device: Device) -> None:
    if not device.backend.keeps_count:
        raise torch.OutOfMemoryError("This allocator cannot be capped, so its refusal is simulated.")
    device.release()
    device.take_peak()
    held = device.take_peak()
    assert held
    device.cap(held.reserved_bytes + _LEFT_FOR_SAVING)


def _at_step(step: int, action: Callable[[], None]) -> Listener:
    started = 0

    def listen(event: object) -> None:
        nonlocal started
        if event == PhaseStarted("train"):
            started += 1
            if started == step:
                action()

    return listen


def _learned(case: Case, machine: Machine, name: str, planner: Planner = untraced_plan) -> tuple[torch.Tensor, Watched]:
    """How far the run moved each layer's weight."""
    recipe, family = job_recipe(case, machine.scratch / name), known_family(case.architecture, case.size)
    model = random_model(family)
    with watching(machine.device, with_peaks=False) as watched:
        train(recipe, model, planner)
    if recipe.method == "full":
        base, trained = (each.weights(family.denoiser) for each in (model, open_model(str(recipe.output_dir / MODEL))))
        return torch.cat([(trained[name].read() - base[name].read()).flatten() for name in sorted(trained)]), watched
    return _changes(family, recipe.output_dir), watched


def _changes(family: Family, run: Path) -> torch.Tensor:
    layers, network = read_lora(run, family)[family.denoiser], family.skeleton(family.denoiser)
    zeros = {name: torch.zeros(network.get_parameter(f"{name}.weight").shape).flatten(1) for name in sorted(layers)}
    return torch.cat([layers[name].applied_to(zero).flatten() for name, zero in zeros.items()])


def _same_weights(expected: torch.Tensor, found: torch.Tensor, problems: list[str]) -> Facts:
    difference = float((expected - found).norm() / expected.norm())
    if not difference < _MOST_DIFFERENCE:
        problems = [*problems, f"the weights differ by {difference:.1%} of what was learned"]
    return judged(problems, relative_difference=difference)
