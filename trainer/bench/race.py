"""One benchmark case: our planned step against the stock loop's best setting, in the same memory."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.contenders import Step, our_step, steps_per_window, stock_step
from trainer.bench.counts import count_ours, count_stock, least_flops
from trainer.bench.stock import FASTEST_FIRST, StockSetting
from trainer.errors import DoesNotFit
from trainer.memory.transport import transport_for
from trainer.preflight.allowances import allocator_budget
from trainer.preflight.measure import AllocatorWatch
from trainer.preflight.plan import Plan
from trainer.preflight.target import Target
from trainer.run.device import cap_allocator, release, synchronize
from trainer.run.setbacks import as_setback

_WARM_UP_STEPS = 2
_MATRIX_SIDE = {"cuda": 8192, "cpu": 2048}


def race(
    case: Case, present: Target, device: torch.device, steps: int, share: float | None = None, with_counts: bool = True
) -> dict[str, Any]:
    """With `share`, the budget is that much of what our own step needs with no checkpointing."""
    plan = budgeted_plan(case, present, share)
    model, transport = case.model(stored_dtype(present)), transport_for(device)
    budget = allocator_budget(plan.target)
    cap_allocator(device, budget, always=True)
    setting, stock_peak = _best_stock_setting(lambda each: stock_step(plan, model, transport, each), device, budget)
    our_peak = _peak(lambda: our_step(plan, model, transport)[0], device)
    ours, window = our_step(plan, model, transport)
    extra = _seconds(window, device) / steps_per_window(plan) if window else 0.0
    if device.type == "cuda":
        [our_seconds] = _medians([ours], device, steps)
        del ours, window
        release(device)
        [stock_seconds] = _medians([stock_step(plan, model, transport, setting)], device, steps)
        release(device)
        [product_seconds] = _medians([_product(device, plan.settings.dtype)], device, steps)
    else:  # step by step in turn, so that other load on the machine hits all alike
        contenders = [ours, stock_step(plan, model, transport, setting), _product(device, plan.settings.dtype)]
        our_seconds, stock_seconds, product_seconds = _medians(contenders, device, steps)
    release(device)
    result: dict[str, Any] = {"ours": {"setting": _describe(plan)}, "stock": {"setting": str(setting)}}
    result = counted(plan, setting) if with_counts else result
    rate = 2 * _MATRIX_SIDE[device.type] ** 3 / product_seconds
    for side, seconds, peak in (("ours", our_seconds + extra, our_peak), ("stock", stock_seconds, stock_peak)):
        result[side] |= {"seconds": seconds, "peak_bytes": peak}
        if with_counts:
            result[side]["matmul_share"] = result[side]["flops"] / seconds / rate
    ratio = stock_seconds / (our_seconds + extra)
    return {"case": case.name, "device": present.card.name, "ratio": ratio, "matmul_flops_per_second": rate, **result}


def budgeted_plan(case: Case, present: Target, share: float | None) -> Plan:
    budget = None
    if share:
        budget = int(share * case.plan(present, checkpointing="none").phases["train"].device_bytes)
    plan = case.plan(present, budget)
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
    levers = ("keep_attention", "precompute_modulation", "offload_activations", "compile", "cuda_graphs")
    parts = [f"{min(settings.checkpointing, plan.blocks)} of {plan.blocks} checkpointed"]
    parts += [f"{min(settings.streamed_blocks, plan.blocks)} streamed"] * bool(settings.streamed_blocks)
    return ", ".join(parts + [lever for lever in levers if getattr(settings, lever)] + plan.lossy)


def _best_stock_setting(
    build: Callable[[StockSetting], Step], device: torch.device, budget: int
) -> tuple[StockSetting, int]:
    for setting in FASTEST_FIRST:
        try:
            if (peak := _peak(lambda: build(setting), device)) <= budget:  # noqa: B023
                return setting, peak
        except RuntimeError as error:
            if as_setback(error) is None:
                raise
        release(device)
    raise DoesNotFit("No setting of the stock loop fits this budget.")


def _peak(build: Callable[[], Step], device: torch.device) -> int:
    with AllocatorWatch(device).watching() as watch:
        step = build()
        with watch.phase("step"):
            step()
            step()
        del step
    release(device)
    return watch.peaks["step"].tensor_bytes


def _medians(contenders: list[Step], device: torch.device, steps: int) -> list[float]:
    rounds = [[_seconds(step, device) for step in contenders] for _ in range(_WARM_UP_STEPS + steps)]
    return [statistics.median(times) for times in zip(*rounds[_WARM_UP_STEPS:], strict=True)]


def _seconds(work: Step, device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started


def _product(device: torch.device, dtype: torch.dtype) -> Step:
    matrix = torch.randn([_MATRIX_SIDE[device.type]] * 2, device=device, dtype=dtype)
    return lambda: matrix @ matrix
