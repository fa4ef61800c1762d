"""What a run writes about itself: metrics, the summary, the report and the trackers. Only the first process does."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import trainer
from trainer.files import appearing_whole, write_text
from trainer.preflight.plan import Plan
from trainer.publish.card import write_model_card
from trainer.publish.report import write_report
from trainer.publish.trackers import Trackers
from trainer.recipe.writer import recipe_text
from trainer.run.device import Meter
from trainer.run.folder import RunFolder

_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate")


class Journal:
    def __init__(self, plan: Plan, meter: Meter, data_lines: list[str], step: int, is_main: bool) -> None:
        """Starts at `step`: lines after it are from work that will be done again."""
        self._plan, self._meter, self._data_lines, self._is_main = plan, meter, data_lines, is_main
        self._folder = plan.work.recipe.output_dir
        self._metrics = self._folder / "metrics.jsonl"
        self.step = step
        self.validation: dict[int, float] = {}
        self._lossy = plan.lossy
        if is_main:
            earlier = RunFolder(self._folder).earlier_summary().get("lossy", []) if step else []
            self._lossy = list(dict.fromkeys(earlier + plan.lossy))
            recipe = plan.work.recipe
            self._rewind(step)
            write_text(self._folder / "recipe.yaml", recipe_text(recipe.but(memory=plan.memory)))
            self._trackers = Trackers(recipe.logging, self._folder, recipe.model_dump(mode="json"))

    def record(self, step: int, values: dict[str, float | None]) -> None:
        self.step = step
        if (loss := values.get("validation_loss")) is not None:
            self.validation[step] = loss
        if self._is_main:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            self._trackers.log({key: value for key, value in values.items() if value is not None}, step)

    def show(self, step: int, pictures: dict[str, Path]) -> None:
        if self._is_main and self._plan.work.recipe.logging.trackers:
            self._trackers.log_pictures({label: Image.open(path) for label, path in pictures.items()}, step)

    def best_step(self) -> int | None:
        """The checkpoint with the least validation loss."""
        saved = [step for step in list(self.validation) if (self._folder / f"checkpoints/step-{step}").exists()]
        return min(saved, key=self.validation.__getitem__, default=None)

    def flush(self) -> None:
        """Before a checkpoint, so that the metrics reach at least as far as it does."""
        if self._is_main:
            with self._metrics.open("ab") as file:
                os.fsync(file.fileno())

    def publish(self, status: str) -> None:
        if self._is_main:
            write_text(self._folder / "summary.json", json.dumps(self._summary(status), indent=2))
            write_report(self._folder)
            if status == "finished":
                write_model_card(self._folder)

    def close(self) -> None:
        if self._is_main:
            self._trackers.close()

    def _rewind(self, step: int) -> None:
        with appearing_whole(self._metrics) as hidden, hidden.open("w", encoding="utf-8") as kept:
            for line in self._lines():
                if line["step"] <= step:
                    kept.write(json.dumps(line) + "\n")
                    if line.get("validation_loss") is not None:
                        self.validation[line["step"]] = line["validation_loss"]

    def _lines(self) -> Iterator[dict[str, Any]]:
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            try:
                yield json.loads(line)
            except ValueError:  # the line that a kill cut short
                continue

    def _summary(self, status: str) -> dict[str, Any]:
        plan, is_cpu = self._plan, self._plan.target.card.is_cpu
        return {
            "format": 1,
            "status": status,
            "family": plan.work.family.name,
            "model_title": plan.work.family.title,
            "step": self.step,
            "steps": plan.work.recipe.train.steps,
            "best_step": self.best_step(),
            "device": plan.target.card.name,
            "processes": plan.work.processes,
            "budget_bytes": plan.target.ram if is_cpu else plan.target.budget,
            "lossy": self._lossy,
            "memory": plan.memory.model_dump(),
            "data": self._data_lines,
            "phases": {name: self._phase(name) for name in plan.phases},
            "measured_by": (
                "The process's anonymous memory, read 50 times a second."
                if is_cpu
                else "The most that torch's allocator reserved, plus the allowance for the CUDA context."
            ),
            "versions": {
                "fitbooth": trainer.__version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in _LIBRARIES},
            },
        }

    def _phase(self, name: str) -> dict[str, Any]:
        need, reading, target = self._plan.phases[name], self._meter.readings.get(name), self._plan.target
        host = need.host_bytes // target.local_processes
        outside = need.allowances.get("CUDA context", 0) + need.allowances.get("collectives", 0)
        is_cpu = target.card.is_cpu
        return {
            "predicted_bytes": host if is_cpu else need.device_bytes,
            "measured_bytes": reading and (reading.host_bytes if is_cpu else reading.reserved_bytes + outside),
            "predicted_tensor_bytes": need.usage.tensor_bytes,
            "measured_tensor_bytes": reading.tensor_bytes if reading and not is_cpu else None,
            "predicted_host_bytes": host,
            "measured_host_bytes": reading and reading.host_bytes,
            "seconds": reading.seconds if reading else 0.0,
        }
