"""Running the checks within the time given, and writing the report after each."""

import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainer.bench.checks.check import FAILED, NOT_RUN, Check, Facts, Machine
from trainer.bench.checks.privacy import anonymous
from trainer.bench.checks.report import new_report
from trainer.bench.checks.workers import Worker, plan_ahead, planners, process_context
from trainer.devices.device import Device
from trainer.events import say
from trainer.preflight.planning.target import Target
from trainer.store.sealed import write_sealed

_SECONDS_BETWEEN_LOOKS = 0.2


def run_checks(checks: list[Check], present: Target, device: Device, out: Path, seconds: float) -> dict[str, Facts]:
    """In the order given, except that the card does not wait for a plan while a later check is ready."""
    deadline, report = time.monotonic() + seconds, new_report(present)
    results = report["checks"] = {check.name: {"status": NOT_RUN} for check in checks}
    write_sealed(out, report)
    context, waiting = process_context(device.backend.queues_work), list(checks)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fitbooth-check-")))
        spare = [Worker(context)]
        stack.callback(lambda: spare[0].close())
        pool = stack.enter_context(planners(context))
        # A check meets, and reports, any error that its planning ahead has met.
        plans = {check.name: pool.apply_async(plan_ahead, (check.plan, present)) for check in checks if check.plan}

        def in_new_process(function: Callable[[Machine], Any], machine: Machine) -> Facts:
            worker, spare[0] = spare[0], Worker(context)
            return worker.run(function, machine, deadline - time.monotonic())

        while waiting and time.monotonic() < deadline:
            check = next((each for each in waiting if each.name not in plans or plans[each.name].ready()), None)
            if check is None:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                continue
            waiting.remove(check)
            started, machine = time.monotonic(), Machine(present, device, scratch / check.name)
            machine.scratch.mkdir()
            if check.prelude:
                in_new_process(check.prelude, machine)
            facts = in_new_process(check.run, machine)
            results[check.name] = anonymous(facts) | {"seconds": round(time.monotonic() - started, 1)}
            write_sealed(out, report)
            _tell(check.name, facts)
            shutil.rmtree(machine.scratch, ignore_errors=True)
    return results


def _tell(name: str, facts: Facts) -> None:
    reason = f" ({facts['reason']})" if "reason" in facts else ""
    say(f"{name}: {facts['status']}{reason}", "heading" if facts["status"] == FAILED else "plain")
    for each in (facts.get("trial") or {}).get("verdicts", ()):
        part = each["value"].lower() if isinstance(each["value"], str) else each["part"]
        say(f"  {part}: {'kept' if each['kept'] else 'dropped'}, {each['reason']}")
