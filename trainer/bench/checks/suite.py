"""The checks, most valuable first."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from trainer.bench.cases import Case
from trainer.bench.checks import promises
from trainer.bench.checks.check import Check
from trainer.bench.checks.jobs import job_plan
from trainer.bench.checks.plans import check_plan
from trainer.bench.checks.speed import check_benchmark, check_streaming_cost
from trainer.bench.checks.toy import check_toy
from trainer.families.jobs import Job
from trainer.families.registry import architectures, families

T = TypeVar("T")


def all_checks(tiny: bool, gpus: int) -> list[Check]:
    """The first needs no plan, so that there is a result while the others are being planned."""
    jobs = [family.jobs for family in families()]
    cases = [[_sized(job, tiny) for job in each.checks] for each in jobs if each.checks]
    firsts, others = [each[0] for each in cases], _in_turn(each[1:] for each in cases)
    streamed = [_sized(each.streamed, tiny) for each in jobs if each.streamed]
    benchmarks = [_sized(job, tiny) for job in _in_turn(each.benchmarks for each in jobs)]
    small = promises.small_case(streamed[0].architecture if streamed else next(iter(architectures())))
    checks = [Check("exact-settings", partial(promises.check_exact_settings, small))]
    checks += [_planned("plan", case) for case in firsts]
    checks += [
        Check("toy-bf16", partial(check_toy, "bf16")),
        _recovery(small, gpus),
        Check("resume", partial(promises.check_resuming, small), prelude=partial(promises.train_until_killed, small)),
        Check("toy-fp16", partial(check_toy, "fp16")),
        Check("streamed-training", partial(promises.check_streamed_training, small)),
        Check("toy-int8", partial(check_toy, "auto", matmul="int8")),
        Check("toy-fp8", partial(check_toy, "auto", matmul="fp8")),
    ]
    if gpus > 1:
        checks.append(Check("own-gpu", partial(promises.check_own_gpu, small)))
    checks += [_planned("trial", case.as_long_run()) for case in firsts]
    checks += [_streaming(case) for case in streamed]
    checks += [_planned("plan", case) for case in others]
    return checks + [
        Check(f"bench-{case.name}", partial(check_benchmark, case), case.as_long_run().plan) for case in benchmarks
    ]


def _planned(kind: str, case: Case) -> Check:
    return Check(f"{kind}-{case.name}", partial(check_plan, case), partial(job_plan, case))


def _recovery(case: Case, gpus: int) -> Check:
    if gpus:  # a tiny model's step would fit in the gaps of what the allocator already holds
        case = replace(case, size="mid").but(data={"resolution": 256})
    return Check("recovery", partial(promises.check_recovery, case))


def _streaming(case: Case) -> Check:
    if case.size:
        case = case.but(memory={"streamed_blocks": "all"})
    return Check(f"streaming-{case.name}", partial(check_streaming_cost, case), partial(job_plan, case))


def _sized(job: Job, tiny: bool) -> Case:
    case = Case.of(job)
    return replace(case, size="tiny").but(data={"resolution": 32}) if tiny else case


def _in_turn(lists: Iterable[Sequence[T]]) -> list[T]:
    return [item for items in zip_longest(*lists) for item in items if item is not None]
