"""What a run has written about itself. The run may be writing more while this reads."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

Point = tuple[int, float]


@dataclass
class Metrics:
    loss: list[Point] = field(default_factory=list)
    validation_loss: list[Point] = field(default_factory=list)
    lr: list[Point] = field(default_factory=list)
    grad_norm: list[Point] = field(default_factory=list)
    seconds: list[Point] = field(default_factory=list)


def read_summary(folder: Path) -> dict[str, Any]:
    summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
    return summary


def read_metrics(folder: Path) -> Metrics:
    """Keeps finite values only. Where a resumed run repeats steps, the later lines count."""
    metrics, path, last = Metrics(), folder / "metrics.jsonl", 0
    if not path.exists():
        return metrics
    series = vars(metrics).items()
    with path.open("rb") as file:
        for line in file:
            try:
                values = from_json(line)
            except ValueError:  # half written, now or by a run that was killed
                continue
            step = values["step"]
            for name, points in series:
                while step <= last and points and points[-1][0] >= step:
                    points.pop()
                if (value := values.get(name)) is not None and math.isfinite(value):
                    points.append((step, value))
            last = step
    return metrics


def numbered_folders(parent: Path) -> dict[int, Path]:
    """The `step-N` folders, in order of N."""
    steps = {path.name.removeprefix("step-"): path for path in parent.glob("step-*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))
