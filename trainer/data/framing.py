"""A picture resized to cover its bucket, cropped to it and perhaps mirrored."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageColor

from trainer.data.buckets import Bucket
from trainer.data.example import Example, Stored
from trainer.data.pictures import Decoded, Unreadable, decode
from trainer.errors import BadInput
from trainer.recipe.schema import Data

Crop = tuple[float, float] | None

_BRIGHTNESS_OUTSIDE_MASK = 0.25


@dataclass(frozen=True)
class Framed:
    pixels: np.ndarray
    mask: np.ndarray | None


def frame(example: Example, data: Data, flip: bool = False, crop: Crop = None) -> Framed:
    """`crop` is (x, y), as fractions of the room that there is to move in; None is the centre."""

    def fitted(image: Image.Image, resample: Image.Resampling) -> np.ndarray:
        values = np.asarray(_cropped(image, example, crop, resample))
        return np.array(values[:, ::-1] if flip else values, order="C")

    picture = _decode(example.picture, example)
    pixels = fitted(picture.over(ImageColor.getrgb(data.background)[:3]), Image.Resampling.LANCZOS)
    if not data.masked_loss:
        return Framed(pixels, None)
    mask = mask_weights(_decode(example.mask, example)) if example.mask else picture.alpha
    if mask is None:
        return Framed(pixels, np.full(pixels.shape[:2], 255, np.uint8))
    return Framed(pixels, fitted(mask, Image.Resampling.BILINEAR))


def thumbnail(example: Example, data: Data, long_side: int) -> Image.Image:
    """The picture as it is trained, but smaller, and dark where its mask leaves it out."""
    # A smaller bucket of the same shape has the same crop, and is quicker to decode for.
    bucket = example.bucket
    shrink = min(1.0, long_side / max(bucket.width, bucket.height))
    small = Bucket(max(1, round(bucket.width * shrink)), max(1, round(bucket.height * shrink)))
    framed = frame(replace(example, bucket=small), data)
    pixels = framed.pixels
    if framed.mask is not None:
        brightness = np.interp(framed.mask, (0, 255), (_BRIGHTNESS_OUTSIDE_MASK, 1))
        pixels = (pixels * brightness[..., None]).astype(np.uint8)
    return Image.fromarray(pixels)


def crop_offset(example: Example, flip: bool = False, crop: Crop = None) -> tuple[int, int]:
    """The frame's (top, left) in the resized and, with `flip`, mirrored picture."""
    width, height = covering_size(example)
    room_x, room_y = width - example.bucket.width, height - example.bucket.height
    left, top = (int(crop[0] * (room_x + 1)), int(crop[1] * (room_y + 1))) if crop else (room_x // 2, room_y // 2)
    return top, room_x - left if flip else left


def covering_size(example: Example) -> tuple[int, int]:
    """The least size, in the picture's own shape, that covers its bucket."""
    (width, height), bucket = example.size, example.bucket
    scale = max(bucket.width / width, bucket.height / height)
    return round(width * scale), round(height * scale)


def mask_weights(mask: Decoded) -> Image.Image:
    """The mask in shades of grey, in which transparent is black."""
    return mask.over((0, 0, 0)).convert("L")


def _cropped(image: Image.Image, example: Example, crop: Crop, resample: Image.Resampling) -> Image.Image:
    # Resizing only the part that is kept spares a long panorama from being enlarged whole.
    (width, height), bucket = covering_size(example), example.bucket
    top, left = crop_offset(example, False, crop)
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + bucket.width) * image.width / width,
        (top + bucket.height) * image.height / height,
    )
    return image.resize((bucket.width, bucket.height), resample, box)


def _decode(stored: Stored, example: Example) -> Decoded:
    try:
        return decode(stored, min(covering_size(example)))
    except Unreadable as error:
        name = f"The mask of {example.name}" if stored is example.mask else example.name
        raise BadInput(f"{name} {error}.", "It changed after the data check. Put it back and run again.") from None
