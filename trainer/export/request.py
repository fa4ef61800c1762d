"""What to export, and the checks on it that need no torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.store.places import check_folder

_OTHER_FILE_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".gguf", ".pt")


class Format(StrEnum):
    kohya = "kohya"
    diffusers = "diffusers"
    merged = "merged"


@dataclass(frozen=True)
class ExportRequest:
    source: Path
    format: Format
    out: Path
    model: str | None = None
    base_keys: Mapping[str, Any] = field(default_factory=dict)
    strength: float = 1.0
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not os.path.exists(self.source):
            raise BadInput(
                f"{self.source} does not exist.", "Name a run's folder, one of its checkpoints, or a LoRA file."
            )
        if not math.isfinite(self.strength):
            raise BadInput(f"--strength {self.strength} is not a number.", "Try a value near 1.")
        check_folder(self.out.parent, "Choose another --out.")

    @property
    def is_one_file(self) -> bool:
        return self.out.suffix == ".safetensors"

    def check_out(self, whole_model: bool) -> None:
        out, is_folder = self.out, whole_model and not self.is_one_file
        if os.path.lexists(out):
            if is_folder:
                raise BadInput(f"{out} already exists.", "Give --out the name of a new folder or .safetensors file.")
            if out.is_dir():
                raise BadInput(f"{out} already exists, as a folder.", "Give --out the name of a new .safetensors file.")
        if whole_model and self.is_one_file and self.format != Format.merged:
            raise BadInput("In diffusers' format, a whole model is a folder.", "For one file, use --format merged.")
        if not self.is_one_file and (not whole_model or out.suffix.lower() in _OTHER_FILE_SUFFIXES):
            raise BadInput(f"Other programs would not load a file named {out.name}.", "End --out with .safetensors.")
        if os.path.lexists(out) and whole_model:  # it may be a base model, even this merge's own
            raise BadInput(f"{out} already exists, and a whole model replaces nothing.", "Choose another --out.")
        if os.path.lexists(out) and not self.overwrite:
            raise BadInput(f"{out} already exists.", "Choose another --out, or add --overwrite.")
