"""A picture as the model is shown it."""

import math

from PIL import Image, ImageOps

from trainer.data.example import Stored
from trainer.data.pictures import decode

SIDE = 640
"""Every view has this side's area, so that one plan holds for all pictures."""
_WIDEST = 2.0
_WHITE = (255, 255, 255)


def view_of(picture: Stored) -> Image.Image:
    """As training has it by default: upright, in sRGB, on white, and cropped to 2:1 at most. Raises `Unreadable`."""
    decoded = decode(picture, SIDE)
    width, height = decoded.size
    return ImageOps.fit(decoded.over(_WHITE), _size(width / height), Image.Resampling.LANCZOS)


def blank_views() -> list[Image.Image]:
    """Of the shapes for which a processor may make the most tokens."""
    return [Image.new("RGB", _size(aspect)) for aspect in (1.0, 4 / 3, 3 / 2, _WIDEST)]


def _size(aspect: float) -> tuple[int, int]:
    stretch = math.sqrt(min(max(aspect, 1 / _WIDEST), _WIDEST))
    return round(SIDE * stretch), round(SIDE / stretch)
