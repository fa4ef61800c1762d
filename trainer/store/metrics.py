"""A run's metrics, a line for each step. The run may be writing more while this reads."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trainer.events import warn
from trainer.run_files import METRICS
from trainer.store.ownership import OwnedFiles

Point = tuple[int, float]

_LINE_START = b'{"step": '


@dataclass
class Metrics:
    loss: list[Point] = field(default_factory=list)
    validation_loss: list[Point] = field(default_factory=list)
    lr: list[Point] = field(default_factory=list)
    grad_norm: list[Point] = field(default_factory=list)
    seconds: list[Point] = field(default_factory=list)


def read_metrics(folder: Path) -> Metrics:
    """Keeps finite values only. Where a resumed run repeats steps, the later lines count."""
    metrics, last = Metrics(), 0
    series = vars(metrics).items()
    for values in _lines(folder / METRICS):
        step = values["step"]
        for name, points in series:
            while step <= last and points and points[-1][0] >= step:
                points.pop()
            if isinstance(value := values.get(name), int | float) and math.isfinite(value):
                points.append((step, value))
        last = step
    return metrics


def holds_only_metrics(path: Path) -> bool:
    """A file that grows has no checksum. It is ours while every line is as we write one, or the start of one."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return all(map(_is_our_line, file))


class MetricsLog:
    def __init__(self, owned: OwnedFiles, step: int) -> None:
        """Starts at `step`: lines after it are from work that will be done again. The file must not be in the way."""
        self._path = owned.folder / METRICS
        kept = "".join(json.dumps(line) + "\n" for line in _lines(self._path) if line["step"] <= step)
        if holds_only_metrics(self._path):
            owned.adopt(METRICS)
        owned.write_text(METRICS, kept)
        self._size: int | None = len(kept)

    def append(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._size is None:
            return
        if self._path.exists() and self._path.stat().st_size not in (0, self._size):
            self._size = None
            warn(f"Somebody has changed {self._path}, so it is left alone and gets no more steps.")
            return
        with self._path.open("ab") as file:
            file.write(json.dumps({"step": step, **values}).encode() + b"\n")
            self._size = file.tell()

    def flush(self) -> None:
        if self._size is not None:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                values = from_json(line)
            except ValueError:  # half written, now or by a run that was killed
                continue
            if isinstance(values, dict) and isinstance(values.get("step"), int):
                yield values


def _is_our_line(line: bytes) -> bool:
    if not line.endswith(b"\n"):
        written = line.rstrip(b"\0")  # a power cut can leave zeros
        return _LINE_START.startswith(written[: len(_LINE_START)])
    try:
        return line.startswith(_LINE_START) and json.dumps(json.loads(line)).encode() == line.rstrip(b"\r\n")
    except ValueError:
        return False
