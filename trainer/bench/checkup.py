"""Running the GPU checks, each in a process of its own, and writing the report as they finish."""

import importlib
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
    # Importing bitsandbytes starts CUDA, which does not survive a fork.
    context: Any = multiprocessing.get_context(
        "spawn" if sys.platform == "win32" or device.type == "cuda" else "forkserver"
    )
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
    following = _Worker(context)
    try:
        for check in checks:
            if time.monotonic() >= deadline:
                break
            started, worker, following = time.monotonic(), following, _Worker(context)
            if check.name in planned:
                planned[check.name].exception()  # the check will meet, and report, the same one
            facts = worker.run(check, present, device, deadline - time.monotonic())
            results[check.name] = {**facts, "seconds": time.monotonic() - started}
            write_text(out, json.dumps(report, indent=2))
            verdict = "passed" if facts["passed"] else facts.get("error", "FAILED").strip().splitlines()[-1]
            say(f"{check.name}: {verdict}")
    finally:  # Python would wait at exit for a worker that is still waiting for its check
        following.close()
        planners.shutdown(cancel_futures=True)
    write_text(out, json.dumps(report, indent=2))
    return report


def _plan(case: Case, present: Target) -> None:
    case.plan(present)


class _Worker:
    """A process for one check. It imports the libraries while the check before it runs."""

    def __init__(self, context: Any) -> None:
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def run(self, check: Check, present: Target, device: torch.device, seconds: float) -> Facts:
        try:
            self._connection.send((check, present, device))
            has_answered = self._connection.poll(max(seconds, 0))
            return self._connection.recv() if has_answered else {"passed": None, "error": "ran out of time"}
        except (EOFError, ConnectionError):
            self._process.join()
            return {"passed": False, "error": f"the process died with status {self._process.exitcode}"}
        finally:
            self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(connection: Connection) -> None:
    console.quiet = True
    for name in _PRELOADED:
        importlib.import_module(name)
    check, present, device = connection.recv()
    try:
        if check.case:  # the others are whole runs, which choose their own card
            take(device)
        connection.send(check.run(present, device))
    except Exception:
        connection.send({"passed": False, "error": traceback.format_exc()})
