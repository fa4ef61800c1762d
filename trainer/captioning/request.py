"""What the `caption` command was asked for."""

from dataclasses import dataclass
from pathlib import Path

from trainer.captioning.instructions import SUBJECT


@dataclass(frozen=True)
class CaptionRequest:
    photos: Path
    model: str | None = None
    trigger: str | None = None
    instruction: str = SUBJECT
    overwrite: bool = False
    vram: float | None = None
