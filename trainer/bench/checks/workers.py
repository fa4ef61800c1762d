"""The processes in which checks run and plans are made."""

import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from trainer.bench.checks.check import FAILED, NOT_RUN, SKIPPED, Facts, Machine, Skip
from trainer.bench.checks.privacy import frames
from trainer.devices.environment import hide_gpus
from trainer.preflight.planning.target import Target
from trainer.text import first_line

_PRELOADED = ["trainer.bench.checks.suite", "peft", "diffusers.models.autoencoders"]
_CORES_FOR_THE_CHECK = 2
_MOST_PLANNERS = 8


def process_context(has_gpu: bool) -> Any:
    # Importing bitsandbytes starts a GPU's runtime, which does not survive a fork.
    if sys.platform != "linux" or has_gpu:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def planners(context: Any) -> Any:
    """A pool on the cores that the checks leave."""
    spare = (psutil.cpu_count(logical=False) or 1) - _CORES_FOR_THE_CHECK
    return context.Pool(min(max(spare, 1), _MOST_PLANNERS), hide_gpus)


def plan_ahead(plan: Callable[[Target], object], target: Target) -> None:
    with suppress(Skip):
        plan(target)


class Worker:
    """A process for one function. It imports the libraries while the check before it runs."""

    def __init__(self, context: Any) -> None:
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()

    def run(self, function: Callable[[Machine], Any], machine: Machine, seconds: float) -> Facts:
        try:
            self._connection.send((function, machine))
            if not self._connection.poll(max(seconds, 0)):
                return {"status": NOT_RUN, "reason": "the time ran out"}
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return {"status": FAILED, "reason": f"its process died with status {self._process.exitcode}"}
        finally:
            self.close()

    def close(self) -> None:
        if self._process.is_alive():
            with suppress(psutil.Error):
                for compiler in psutil.Process(self._process.pid).children(recursive=True):
                    compiler.kill()
        self._process.kill()
        self._process.join()


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # a fork server has the one that it started with
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a run collects garbage between phases, and need not scan the libraries' objects
    function, machine = connection.recv()
    try:
        connection.send(function(machine))
    except Skip as skip:
        connection.send({"status": SKIPPED, "reason": str(skip)})
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {first_line(error)}"
        connection.send({"status": FAILED, "reason": reason, "raised_at": frames(error)})
