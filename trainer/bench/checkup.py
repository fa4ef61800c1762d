"""Running the GPU checks, each in a process of its own, and writing the report as they finish."""

import json
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from trainer.bench.cases import Case
from trainer.bench.checks import Check, Facts
from trainer.files import write_text
from trainer.preflight.target import Target
from trainer.run.device import take
from trainer.terminal import console, say

_PRELOADED = ["trainer.bench.checks", "peft", "diffusers.models.autoencoders", "transformers.models.clip.modeling_clip"]


def run_checks(checks: list[Check], present: Target, device: torch.device, out: Path, seconds: float) -> dict[str, Any]:
    """Checks that the time does not reach are reported as not run."""
    deadline = time.monotonic() + seconds
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    results: dict[str, Facts] = {check.name: {"passed": None, "error": "not run"} for check in checks}
    report = {
        "device": present.card.name,
        "is_gpu": device.type == "cuda",
        "torch": torch.__version__,
        "checks": results,
    }
    # Planning needs no GPU and is remembered, so spare cores do it while the first checks run.
    planners = ProcessPoolExecutor(max(1, (os.cpu_count() or 1) - 2), context)
    planned = {check.name: planners.submit(_plan, check.case, present) for check in checks if check.case}
    for check in checks:
        if time.monotonic() >= deadline:
            break
        started = time.monotonic()
        if check.name in planned:
            planned[check.name].exception()  # the check will meet, and report, the same one
        facts = _in_own_process(context, check, present, device, deadline - time.monotonic())
        results[check.name] = {**facts, "seconds": time.monotonic() - started}
        write_text(out, json.dumps(report, indent=2))
        say(f"{check.name}: {'passed' if facts['passed'] else facts.get('error', 'FAILED').strip().splitlines()[-1]}")
    planners.shutdown(cancel_futures=True)
    write_text(out, json.dumps(report, indent=2))
    return report


def _plan(case: Case, present: Target) -> None:
    case.plan(present)


def _in_own_process(context: Any, check: Check, present: Target, device: torch.device, seconds: float) -> Facts:
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(check, present, device, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(max(seconds, 0)) else {"passed": None, "error": "ran out of time"}
    except EOFError:
        process.join()
        return {"passed": False, "error": f"the process died with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def _run(check: Check, present: Target, device: torch.device, sender: Connection) -> None:
    console.quiet = True
    try:
        if check.case:  # the others are whole runs, which choose their own card
            take(device)
        sender.send(check.run(present, device))
    except Exception:
        sender.send({"passed": False, "error": traceback.format_exc()})
