"""The checkpoints of a run's folder."""

import json
import re
import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.errors import BadInput
from trainer.files import appearing_whole, remove_whole
from trainer.memory.sharding import fill
from trainer.seeds import digest
from trainer.terminal import warn
from trainer.weights import LazyTensor, open_safetensors

FORMAT = 1
RECORD = "checkpoint.json"
STATE_FILES = ("weights.safetensors", "state.safetensors")
"""A whole model's trained weights have a file of their own. Everything else that training changes is in the second."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    identity: dict[str, Any]
    scalars: dict[str, Any]

    def restore(self, state: dict[str, Tensor]) -> None:
        saved: dict[str, LazyTensor] = {}
        for path in filter(Path.exists, (self.folder / name for name in STATE_FILES)):
            saved |= open_safetensors(path)[0]
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        if shapes != {name: tensor.shape for name, tensor in saved.items()}:
            raise BadInput(f"{self.folder} holds other layers than this recipe trains.", "Use a new output_dir.")
        for name, tensor in state.items():
            fill(tensor, saved[name].read())


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def newest(self) -> Checkpoint | None:
        """The newest intact one. Damaged ones are set aside, not deleted."""
        for step in reversed(self.steps()):
            if checkpoint := self._read(step):
                return checkpoint
            aside = self.folder / f"damaged-step-{step}-{uuid.uuid4().hex[:6]}"
            self.path(step).rename(aside)
            warn(f"The checkpoint of step {step} is damaged. It is now {aside}, and the one before it is used, if any.")
        return None

    def write(
        self, step: int, identity: dict[str, Any], scalars: dict[str, Any], write_files: Callable[[Path], None]
    ) -> None:
        with appearing_whole(self.path(step)) as hidden:
            hidden.mkdir()
            write_files(hidden)
            files = {path.name: _checksum(path) for path in sorted(hidden.iterdir())}
            record = {"format": FORMAT, "step": step, "identity": identity, "scalars": scalars, "files": files}
            (hidden / RECORD).write_text(json.dumps({**record, "checksum": digest(record)}, indent=1), encoding="utf-8")

    def prune(self, keep: int | None, best: int | None, identity: dict[str, Any]) -> None:
        for step in self.steps()[:-keep] if keep else ():
            record = self._record(step)
            if step != best and record and record["identity"].items() <= identity.items():
                remove_whole(self.path(step))

    def _read(self, step: int) -> Checkpoint | None:
        record, folder = self._record(step), self.path(step)
        if record is None or record["step"] != step:
            return None
        # The LoRA files are for the user, who may move them. Only the state is needed to resume.
        needed = {name: checksum for name, checksum in record["files"].items() if name in STATE_FILES}
        if all((folder / name).is_file() and _checksum(folder / name) == checksum for name, checksum in needed.items()):
            return Checkpoint(folder, step, record["identity"], record["scalars"])
        return None

    def _record(self, step: int) -> dict[str, Any] | None:
        try:
            record = json.loads((self.path(step) / RECORD).read_bytes())
            version, checksum = int(record["format"]), record.pop("checksum", None)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT:
            raise BadInput(f"{self.path(step)} has format {version}, from a newer fitbooth.", "Upgrade fitbooth.")
        return record if checksum == digest(record) else None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
