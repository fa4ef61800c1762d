"""What streaming costs, and the benchmark's cases."""

from concurrent.futures import ThreadPoolExecutor

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.checks.check import MEASURED, Facts, Machine, Skip, judged
from trainer.bench.checks.jobs import job_plan, job_target
from trainer.bench.race import median_seconds, race
from trainer.devices.process_group import ProcessGroup
from trainer.engine.tuning import ExecutionPath, Tuner
from trainer.errors import DoesNotFit
from trainer.preflight.planning.allowances import allocator_budget
from trainer.preflight.trace.dry_run import DryRun, DryTraining

_TIMED_STEPS = 3
_MOST_UNHIDDEN = 1.1


def check_streaming_cost(case: Case, machine: Machine) -> Facts:
    """The arithmetic alone is timed by leaving the copies out, so the blocks never have to fit on the card."""
    plan, device = job_plan(case, machine.present), machine.device
    if not plan.settings.streamed_blocks:
        raise Skip("its plan streams nothing")
    device.activate()
    device.cap(allocator_budget(plan.target))
    dry_run = DryRun(case.model(stored_dtype(plan.target)), plan.settings, device.transport())
    with ThreadPoolExecutor(1) as worker:
        training = DryTraining(plan.work.for_tracing, dry_run, ProcessGroup(device), worker)
        trainee, passes = training.trainee, training.passes(1)
    tuner = Tuner(trainee, device, shapes_vary=False)

    def timed(overlapped: bool) -> float:
        tuner.switch(ExecutionPath(overlapped_copies=overlapped and tuner.can_overlap_copies))
        return median_seconds([lambda: trainee.accumulate(passes)], device, _TIMED_STEPS)[0]

    seconds = {"in_line": timed(overlapped=False), "overlapped": timed(overlapped=True)}
    for runner in trainee.networks.placed.runners.values():
        runner.fetch = None
    seconds["arithmetic"] = timed(overlapped=True)
    facts = {"pass_seconds": seconds, "cost": seconds["overlapped"] / seconds["arithmetic"] - 1}
    if not tuner.can_overlap_copies:
        return {"status": MEASURED, **facts}
    return judged(unhidden_copies(**seconds), **facts)


def unhidden_copies(in_line: float, overlapped: float, arithmetic: float) -> list[str]:
    """A pass can be no faster than the slower of its copies and its arithmetic, and should be within 10% of that."""
    least = max(arithmetic, in_line - arithmetic)
    if overlapped > _MOST_UNHIDDEN * least:
        return [f"a streamed pass took {overlapped:.3g} s, where full overlap would give {least:.3g} s"]
    return []


def check_benchmark(case: Case, machine: Machine) -> Facts:
    job_target(case, machine.present)  # skips a case for a larger card
    machine.device.activate()
    try:
        return {"status": MEASURED, **race(case, machine.present, machine.device, _TIMED_STEPS, with_counts=False)}
    except DoesNotFit as error:
        raise Skip(error.cause) from None
