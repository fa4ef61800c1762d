"""One benchmark case: our step against the stock loop's best setting, plain and compiled, in the same memory."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.contenders import Step, our_step, our_trial, steps_per_window, stock_step
from trainer.bench.counts import count_ours, count_stock, least_flops
from trainer.bench.stock import FASTEST_FIRST, StockSetting
from trainer.devices.device import Device
from trainer.engine.tuning import ExecutionPath
from trainer.errors import DoesNotFit
from trainer.events import warn
from trainer.models.model import Model
from trainer.preflight.planning.allowances import allocator_budget
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.target import Target
from trainer.preflight.planning.tuned_path import TUNED_KEYS
from trainer.run.trial.verdicts import TrialResult
from trainer.text import first_line

_WARM_UP_STEPS = 2


def race(
    case: Case,
    present: Target,
    device: Device,
    steps: int,
    share: float | None = None,
    with_counts: bool = True,
    compiling: bool = True,
) -> dict[str, Any]:
    """Our side is what `auto` gives a long run, after its trial. Without `compiling`, no side is compiled.

    A case with 8-bit products is also timed against our own exact step.
    With `share`, the budget is that much of what our own step needs with no checkpointing.
    """
    case = case if compiling else case.but(memory={"compile": False})
    plan = budgeted_plan(case, present, share)
    model, transport = case.model(stored_dtype(present)), device.transport()
    budget = allocator_budget(plan.target)
    device.cap(budget)
    plan, trial = _tried(plan, model, device)
    stock = partial(stock_step, plan, model, transport)
    builders: dict[str, Callable[[], Step]] = {"ours": lambda: our_step(plan, model, device, trial.path)[0]}
    setting, stock_peak = _best_stock_setting(stock, device, budget, compiled=False)
    builders["stock"] = partial(stock, setting)
    result: dict[str, Any] = {"ours": {"setting": _describe(plan)}, "stock": {"setting": str(setting)}}
    if with_counts:
        result = counted(plan, setting)
    result["ours"]["peak_bytes"], result["stock"]["peak_bytes"] = _peak(builders["ours"], device), stock_peak
    windows = {"ours": plan}
    if case.matmul != "exact":
        exact, exact_trial = _tried(budgeted_plan(case.but(memory={"matmul": "exact"}), present, share), model, device)
        builders["exact"], windows["exact"] = lambda: our_step(exact, model, device, exact_trial.path)[0], exact
        result["exact"] = {"setting": _describe(exact), "peak_bytes": _peak(builders["exact"], device)}
    if compiling:
        try:
            setting, peak = _best_stock_setting(stock, device, budget, compiled=True)
            builders["compiled"], result["compiled"] = (
                partial(stock, setting),
                {"setting": str(setting), "peak_bytes": peak},
            )
        except Exception as error:  # compilers fail in ways of their own
            warn(f"The stock loop could not be timed with compiled blocks: {first_line(error)}")
        device.release()
    seconds = _timed(builders | {"product": lambda: _product(device, plan.settings.dtype)}, device, steps)
    for side, planned in windows.items():
        if planned.settings.precompute_modulation and (window := our_step(planned, model, device, ExecutionPath())[1]):
            seconds[side] += median_seconds([window], device, 1)[0] / steps_per_window(planned)
            del window
            device.release()
    rate = 2 * _matrix_side(device) ** 3 / seconds["product"]
    for side in builders:
        result[side]["seconds"] = seconds[side]
        if "flops" in result[side]:
            result[side]["matmul_share"] = result[side]["flops"] / seconds[side] / rate
    return {
        "case": case.name,
        "device": present.card.name,
        "ratio": seconds["stock"] / seconds["ours"],
        "ratio_to_compiled": seconds["compiled"] / seconds["ours"] if "compiled" in seconds else None,
        "ratio_to_exact": seconds["exact"] / seconds["ours"] if "exact" in seconds else None,
        "matmul_flops_per_second": rate,
        "trial": trial.as_json(),
        **result,
    }


def _tried(plan: Plan, model: Model, device: Device) -> tuple[Plan, TrialResult]:
    """With only the parts of the tuned path that passed."""
    trial = our_trial(plan, model, device)
    device.release()
    return replace(plan, settings=plan.settings.but(**{key: getattr(trial.path, key) for key in TUNED_KEYS})), trial


def _timed(builders: dict[str, Callable[[], Step]], device: Device, steps: int) -> dict[str, float]:
    """Where all fit at once, step by step in turn, so that other load on the machine hits all alike."""
    rounds = [list(builders)] if device.backend.shares_host_memory else [[name] for name in builders]
    seconds: dict[str, float] = {}
    for names in rounds:
        seconds |= zip(names, median_seconds([builders[name]() for name in names], device, steps), strict=True)
        device.release()
    return seconds


def budgeted_plan(case: Case, present: Target, share: float | None) -> Plan:
    budget = None
    if share:
        budget = int(share * case.plan(present, checkpointing="none").phases["train"].device_bytes)
    plan = case.as_long_run().plan(present, budget)
    if not plan.fits:
        raise DoesNotFit(f"{case.name} does not fit: {plan.shortfall}.")
    return plan


def counted(plan: Plan, setting: StockSetting) -> dict[str, Any]:
    least = least_flops(plan)
    ours, stock = asdict(count_ours(plan)), asdict(count_stock(plan, setting))
    return {
        "budget_bytes": plan.target.budget,
        "least_flops": least,
        "ours": {"setting": _describe(plan), **ours},
        "stock": {"setting": str(setting), **stock},
    }


def count_only(case: Case, target: Target) -> dict[str, Any]:
    """For a card that is not here. The stock loop's setting is chosen by its trace."""
    plan = budgeted_plan(case, target, None)
    fitting = (s for s in FASTEST_FIRST[:2] if count_stock(plan, s).tensor_bytes <= allocator_budget(plan.target))
    return {
        "case": case.name,
        "device": f"{target.card.name}, traced",
        **counted(plan, next(fitting, FASTEST_FIRST[-1])),
    }


def _describe(plan: Plan) -> str:
    settings = plan.settings
    keys = ("keep_attention", "precompute_modulation", "offload_activations", *TUNED_KEYS)
    parts = [f"{min(settings.checkpointing, plan.blocks)} of {plan.blocks} checkpointed"]
    if settings.streamed_blocks:
        parts.append(f"{min(settings.streamed_blocks, plan.blocks)} streamed")
    return ", ".join(parts + [key for key in keys if getattr(settings, key)] + plan.lossy)


def _best_stock_setting(
    build: Callable[[StockSetting], Step], device: Device, budget: int, compiled: bool
) -> tuple[StockSetting, int]:
    for setting in (replace(each, compiled=compiled) for each in FASTEST_FIRST):
        try:
            if (peak := _peak(partial(build, setting), device)) <= budget:
                return setting, peak
        except RuntimeError as error:
            if not device.is_out_of_memory(error):
                raise
        device.release()
    raise DoesNotFit("No setting of the stock loop fits this budget.")


def _peak(build: Callable[[], Step], device: Device) -> int:
    with device.watch_allocator() as watch:
        step = build()
        step()  # compiles, and makes the optimizer's state
        with watch.phase("step"):
            step()
        del step
    device.release()
    return watch.peaks["step"].tensor_bytes


def median_seconds(contenders: list[Step], device: Device, steps: int) -> list[float]:
    rounds = [[_seconds(step, device) for step in contenders] for _ in range(_WARM_UP_STEPS + steps)]
    return [statistics.median(times) for times in zip(*rounds[_WARM_UP_STEPS:], strict=True)]


def _seconds(work: Step, device: Device) -> float:
    device.synchronize()
    started = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - started


def _product(device: Device, dtype: torch.dtype) -> Step:
    matrix = torch.randn([_matrix_side(device)] * 2, device=device.torch_device, dtype=dtype)
    return lambda: matrix @ matrix


def _matrix_side(device: Device) -> int:
    return 8192 if device.backend.queues_work else 2048
