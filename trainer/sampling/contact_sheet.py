"""Many pictures in one."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

_CELL = 256
_MOST_PICTURES = 1024


def contact_sheet(pictures: Sequence[Path]) -> Image.Image:
    pictures, sizes = pictures[:_MOST_PICTURES], []
    for path in pictures:
        with Image.open(path) as picture:
            sizes.append(picture.size)
    widest, tallest = map(max, zip(*sizes, strict=True))
    shrink = min(1.0, _CELL / max(widest, tallest))
    width, height = max(1, round(widest * shrink)), max(1, round(tallest * shrink))
    columns = math.ceil(math.sqrt(len(pictures)))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for index, path in enumerate(pictures):
        with Image.open(path) as picture:
            cell = ImageOps.pad(picture, (width, height), Image.Resampling.LANCZOS, "white")
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet
