"""Owning a run's folder: one run at a time, and never over someone else's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainer.errors import BadInput
from trainer.files import sweep_partials, write_text
from trainer.formats.lora_files import DIFFUSERS_FILE, KOHYA_FILE
from trainer.publish.record import read_summary
from trainer.run.checkpoints import FORMAT, RECORD, Checkpoint, Checkpoints
from trainer.run.identity import refuse_changes
from trainer.terminal import say

MARKER = ".fitbooth-run.json"
_WRITTEN = (
    *(DIFFUSERS_FILE, KOHYA_FILE, "model", "recipe.yaml", "metrics.jsonl", "summary.json"),
    *("checkpoints", "samples", "report.html", "README.md"),
)


@dataclass(frozen=True)
class Progress:
    checkpoint: Checkpoint | None
    is_finished: bool
    """The outputs are those of the recipe's last step."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        is_ours = (self.path / MARKER).exists() or any(self.path.glob(f"checkpoints/*/{RECORD}"))
        if not is_ours and (foreign := [name for name in _WRITTEN if (self.path / name).exists()]):
            raise BadInput(
                f"{self.path} is not a fitbooth run, and holds {', '.join(foreign)}, which a run would overwrite.",
                "Choose another output_dir.",
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".fitbooth-lock").acquire(blocking=False)
        except Timeout:
            raise BadInput(f"Another run is using {self.path}.", "Wait for it, or choose another output_dir.") from None
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise BadInput(f"{self.path} cannot be written: {error.strerror}.", "Choose another output_dir.") from None
        with lock:
            if not (self.path / MARKER).exists():
                self._mark({})
            own = ("checkpoints", "class_images", "samples/*", "cache", "cache/*")
            for folder in [self.path, *(folder for pattern in own for folder in self.path.glob(pattern))]:
                sweep_partials(folder)
            yield

    def progress(self, identity: dict[str, Any], steps: int) -> Progress:
        """Refuses a recipe that does not continue what the folder holds."""
        finished = self._marker().get("finished")
        checkpoint = self.checkpoints.newest()
        for stored in ([finished["identity"]] if finished else []) + ([checkpoint.identity] if checkpoint else []):
            refuse_changes(stored, identity, self.path)
        reached = max(checkpoint.step if checkpoint else 0, finished["step"] if finished else 0)
        if reached > steps:
            raise BadInput(
                f"train.steps is {steps}, but the run in {self.path} has reached step {reached}.",
                "For earlier weights, take them from checkpoints/. To train again, choose another output_dir.",
            )
        has_outputs = all((self.path / name).exists() for name in finished["outputs"]) if finished else False
        if finished and finished["step"] < steps:
            if checkpoint is None and has_outputs:
                raise BadInput(
                    f"train.steps is raised, but {self.path} no longer has a checkpoint to go on from.",
                    "Choose another output_dir. To build on the finished LoRA, name it in lora.init.",
                )
            say(f"This run finished at step {finished['step']}. Its outputs will be replaced at step {steps}.")
        return Progress(checkpoint, is_finished=has_outputs and finished is not None and finished["step"] == steps)

    def earlier_summary(self) -> dict[str, Any]:
        """Of the launch that a resume would go on from. Empty if there is none."""
        try:
            return read_summary(self.path) if any(self.path.glob(f"checkpoints/step-*/{RECORD}")) else {}
        except (OSError, ValueError):
            return {}

    def is_published(self) -> bool:
        """Whether the report and the model card of the finished run were written."""
        return bool(self._marker().get("published"))

    def mark_published(self, published: bool) -> None:
        self._mark(self._marker() | {"published": published})

    def mark_finished(self, identity: dict[str, Any], step: int, outputs: list[str]) -> None:
        self._mark({"finished": {"identity": identity, "step": step, "outputs": outputs}})

    def _mark(self, facts: dict[str, Any]) -> None:
        write_text(self.path / MARKER, json.dumps({"format": FORMAT, **facts}))

    def _marker(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / MARKER).read_bytes())
        except ValueError:
            return {}
