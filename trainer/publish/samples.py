"""A run's sample pictures, and their arrangement by prompt and step."""

import base64
import io
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from PIL import Image

from trainer.store.record import Sample

MOST_COLUMNS = 10
MOST_ROWS = 24
_THUMBNAIL_PIXELS = 288


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    prompts: dict[str, list[dict[int, Sample]]]
    """For each prompt, a row per picture, holding that picture by step."""
    left_out: bool


def arrange(samples: list[Sample], best_step: int | None) -> Grid:
    all_steps = sorted({sample.step for sample in samples})
    steps = _spread(all_steps, best_step)
    rows: dict[tuple[str, int], dict[int, Sample]] = {}
    for step in reversed(steps):  # in today's order of prompts
        seen: Counter[str] = Counter()
        for sample in samples:
            if sample.step == step:
                rows.setdefault((sample.prompt, seen[sample.prompt]), {})[step] = sample
                seen[sample.prompt] += 1
    prompts: dict[str, list[dict[int, Sample]]] = {}
    for key in sorted(rows, key=lambda key: key[1])[:MOST_ROWS]:  # every prompt's first picture before any second
        prompts.setdefault(key[0], []).append(rows[key])
    return Grid(steps, prompts, left_out=len(steps) < len(all_steps) or len(rows) > MOST_ROWS)


def thumbnail(path: Path) -> str:
    """As a data address, which is empty if the file is no longer a picture."""
    try:
        return _thumbnail(path, path.stat().st_mtime_ns)
    except OSError:
        return ""


def data_address(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.convert("RGB").save(encoded, "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def _spread(steps: list[int], best_step: int | None) -> list[int]:
    """The stride doubles as the run grows, so that a refresh mostly shows thumbnails that are already made."""
    wanted, stride = {*steps[-1:], *(step for step in steps if step == best_step)}, 1
    while len(chosen := wanted.union(steps[::stride])) > MOST_COLUMNS:
        stride *= 2
    return sorted(chosen)


@lru_cache(maxsize=2 * MOST_COLUMNS * MOST_ROWS)
def _thumbnail(path: Path, modified: int) -> str:
    with Image.open(path) as picture:
        picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
        return data_address(picture)
