"""Whole runs of the families' jobs, held to their plans."""

from contextlib import nullcontext, suppress
from dataclasses import asdict

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.checks.check import Facts, Machine, Skip, judged
from trainer.bench.checks.jobs import STEPS, job_plan, job_recipe
from trainer.bench.watching import Watched, watching
from trainer.devices.device import Peak
from trainer.devices.host import free_disk
from trainer.events import listening
from trainer.preflight.planning.allowances import outside_allocator
from trainer.preflight.planning.plan import Plan, size_text
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.planning.target import Target
from trainer.preflight.workload import Workload
from trainer.recovery import Stopped
from trainer.run.meter import PhaseStarted
from trainer.run.training import train
from trainer.store.folder import RunFolder

_SIGNS_OF_FAULTS = ("were skipped", "non-finite", "without 8-bit products")


def check_plan(case: Case, machine: Machine) -> Facts:
    """The run ends under its first plan, and takes no more memory than that plan predicted. A long one is cut short."""
    plan = job_plan(case, machine.present)
    if not plan.fits:
        return judged([f"it does not fit the card that it is for: {plan.shortfall}"])
    if (needed := sum(plan.disk.values())) > free_disk(machine.scratch):
        raise Skip(f"it writes {size_text(needed)}, which the temporary folder has no room for")
    recipe, model = job_recipe(case, machine.scratch), case.model(stored_dtype(plan.target))
    is_long = recipe.train.steps > STEPS

    def planner(work: Workload, target: Target) -> Plan:
        return make_plan(work, target if target.is_imitated or not plan.target.is_imitated else plan.target)

    # An allocator that keeps no count has one watcher at a time, and a trial needs it.
    with_peaks = machine.device.backend.keeps_count or not (is_long or case.matmul != "exact")
    stopping = listening(_StopAfterSomeSteps()) if is_long else nullcontext()
    with watching(machine.device, with_peaks) as watched, stopping, suppress(Stopped):
        train(recipe, model, planner)
    plan, trial = watched.plans[0], RunFolder(recipe.output_dir).earlier_summary().get("trial")
    peaks = {name: watched.peaks[name] for name in plan.phases if name in watched.peaks}
    problems = _mishaps(watched) or shortfalls_of(predicted_bytes(plan), peaks)
    return judged(
        problems,
        job=asdict(case),
        card=plan.target.card.like or plan.target.card.name,
        budget_bytes=plan.target.budget,
        settings=asdict(plan.settings),
        replans=len(watched.plans) - 1,
        phases={name: _phase(plan, name, peak) for name, peak in peaks.items()},
        observed=watched.observation and asdict(watched.observation),
        trial=trial,
        warnings=watched.warnings,
    )


def predicted_bytes(plan: Plan) -> dict[str, int]:
    """For torch's allocator. The context is left out on both sides, since the real card's is not the imitated one's."""
    outside = sum(outside_allocator(plan.target).values())
    return {name: need.device_bytes - outside for name, need in plan.phases.items()}


def shortfalls_of(predicted: dict[str, int], measured: dict[str, Peak]) -> list[str]:
    """A phase's tensors are held to its prediction. What is reserved outlasts it, and is held to the highest."""
    problems = []
    for name, peak in measured.items():
        if peak.tensor_bytes > predicted[name]:
            problems.append(f"{name} took {peak.tensor_bytes:,} bytes, and {predicted[name]:,} were predicted")
        elif peak.reserved_bytes > (most := max(predicted.values())):
            problems.append(f"{name} reserved {peak.reserved_bytes:,} bytes, and at most {most:,} were predicted")
    return problems


def _mishaps(watched: Watched) -> list[str]:
    if len(watched.plans) > 1:
        return ["it ran out of memory, and had to plan again"]
    return [warning for warning in watched.warnings if any(sign in warning for sign in _SIGNS_OF_FAULTS)]


def _phase(plan: Plan, name: str, peak: Peak) -> Facts:
    need = plan.phases[name]
    return {
        "predicted_bytes": predicted_bytes(plan)[name],
        "traced_bytes": need.usage.tensor_bytes,
        "allowances": need.allowances,
        "measured": asdict(peak),
    }


class _StopAfterSomeSteps:
    def __init__(self) -> None:
        self._steps = 0

    def __call__(self, event: object) -> None:
        if event == PhaseStarted("train"):
            self._steps += 1
            if self._steps > STEPS:
                raise Stopped()
