"""A run's sample pictures, and their arrangement by prompt and step."""

import base64
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from PIL import Image

MOST_COLUMNS = 10
MOST_ROWS = 24
_THUMBNAIL_PIXELS = 288


@dataclass(frozen=True)
class Sample:
    path: Path
    prompt: str
    seed: int
    steps: int
    guidance: float

    @property
    def link(self) -> str:
        """Relative to the run's folder."""
        return "/".join(self.path.parts[-3:])

    @property
    def thumbnail(self) -> str:
        return _thumbnail(self.path, self.path.stat().st_mtime_ns)


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    prompts: dict[str, list[dict[int, Sample]]]
    """For each prompt, a row per picture, holding that picture by step."""
    left_out: bool


def samples_in(step_folder: Path) -> list[Sample]:
    """Passes over files that the run did not make."""
    named = [
        ((int(match[1]), int(match[2])), path)
        for path in step_folder.glob("*.png")
        if (match := re.fullmatch(r"([0-9]+)-([0-9]+)(-[0-9a-f]+)?", path.stem))
    ]
    return [sample for _, path in sorted(named) if (sample := _read(path))]


def arrange(folders: dict[int, Path], best_step: int | None) -> Grid:
    steps = _spread(list(folders), best_step)
    rows: dict[tuple[str, int], dict[int, Sample]] = {}
    for step in reversed(steps):  # today's prompts come before those of earlier attempts
        seen: Counter[str] = Counter()
        for sample in samples_in(folders[step]):
            rows.setdefault((sample.prompt, seen[sample.prompt]), {})[step] = sample
            seen[sample.prompt] += 1
    prompts: dict[str, list[dict[int, Sample]]] = {}
    for key in sorted(rows, key=lambda key: key[1])[:MOST_ROWS]:  # every prompt's first picture before any second
        prompts.setdefault(key[0], []).append(rows[key])
    return Grid(steps, prompts, left_out=len(steps) < len(folders) or len(rows) > MOST_ROWS)


def _spread(steps: list[int], best_step: int | None) -> list[int]:
    """The stride doubles as the run grows, so that a refresh mostly shows thumbnails that are already made."""
    wanted, stride = {*steps[-1:], *(step for step in steps if step == best_step)}, 1
    while len(chosen := wanted.union(steps[::stride])) > MOST_COLUMNS:
        stride *= 2
    return sorted(chosen)


def _read(path: Path) -> Sample | None:
    try:
        with Image.open(path) as picture:
            facts = json.loads(picture.info["fitbooth"])
        return Sample(path, facts["prompt"], facts["seed"], facts["steps"], facts["guidance"])
    except (OSError, ValueError, KeyError):
        return None


@lru_cache(maxsize=2 * MOST_COLUMNS * MOST_ROWS)
def _thumbnail(path: Path, modified: int) -> str:
    encoded = io.BytesIO()
    try:
        with Image.open(path) as picture:
            picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
            picture.convert("RGB").save(encoded, "JPEG", quality=82)
    except OSError:
        return ""
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
