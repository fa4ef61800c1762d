"""Picture files to upright sRGB pixels, however they were saved."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from trainer.data.example import Stored

MAX_PIXELS = 300_000_000
PIXELS_DECODED_AT_ONCE = 120_000_000
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp"}
    | {".gif"}
)
# The text that marks a PNG as drawn by this program.
PNG_KEY = "fitbooth"

# Pillow's own limit refuses a phone's 200 megapixels. MAX_PIXELS replaces it.
Image.MAX_IMAGE_PIXELS = None

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# A quick shrink by a whole factor stops at this many times the size needed, where it leaves no visible trace.
_SHRINK_MARGIN = 3
# A mask that is nowhere brighter than this holds class numbers, not shades.
_LARGEST_LABEL = 31
_MOST_FLAT_SHADES = 4
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """Says what is wrong, in words that follow the file's name."""


@dataclass(frozen=True, slots=True)
class StoredFile:
    path: str

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def identity(self) -> tuple[str, str]:
        status = os.stat(self.path)
        return self.path, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@dataclass(frozen=True, slots=True)
class StoredMask(StoredFile):
    """A file that is decoded as a mask: where it marks the subject with a label or a colour, that is white."""

    def identity(self) -> tuple[str, str]:
        place, stamp = StoredFile.identity(self)
        return f"{place}#mask", stamp


@dataclass(frozen=True)
class Decoded:
    """`colours` and `alpha` may be shrunk; `size` is the whole picture's."""

    colours: Image.Image
    alpha: Image.Image | None
    size: tuple[int, int]
    is_whitened: bool = False

    def over(self, background: tuple[int, ...]) -> Image.Image:
        """The colours, with `background` behind what is transparent."""
        if self.alpha is None:
            return self.colours
        return Image.composite(self.colours, Image.new("RGB", self.colours.size, background), self.alpha)


def decode(stored: Stored, short_side: int) -> Decoded:
    """Decodes the whole file, keeping enough detail for a picture whose shorter side is `short_side`."""
    try:
        with stored.open() as file, _opened(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(
                    f"is {image.width}x{image.height}, past the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it"
                )
            with _budget.holding(image.width * image.height):
                return _decoded(image, short_side * _SHRINK_MARGIN, isinstance(stored, StoredMask))
    except (Unreadable, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Unreadable("is not a picture in a format that can be read. Save it as JPEG or PNG") from None
    except Exception as error:  # Decoders raise many types for a damaged file.
        if isinstance(error, OSError) and error.strerror:
            raise Unreadable(f"cannot be read: {error.strerror}") from None
        raise Unreadable(f"is damaged ({str(error).strip()}). Copy it again or remove it") from None


def was_drawn_here(path: str) -> bool:
    """Whether a file is a sample or a class image of ours, by the mark in its header."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return PNG_KEY in image.info
    except (OSError, ValueError, SyntaxError):
        return False


def _opened(file: BinaryIO) -> Image.Image:
    start = file.read(64)
    file.seek(0)
    if not start:
        raise Unreadable("is empty. Copy it again or remove it")
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable("is a Git LFS pointer. Run `git lfs pull`")
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start:
        _register_heif()
        return Image.open(file, formats=["HEIF"])
    return Image.open(file, formats=_FORMATS)


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)


def _decoded(image: Image.Image, short_side: int, is_mask: bool) -> Decoded:
    stored_size = image.size
    # Whether a mask is whitened must not depend on the size that it is decoded at.
    whitened = _whitened(image) if is_mask else None
    drafted = image.format in ("JPEG", "MPO") and not is_mask and image.draft(None, (short_side, short_side))
    image.load()
    width, height = stored_size if drafted else image.size
    profile = image.info.get("icc_profile")
    orientation = _orientation(image)
    image = whitened or _eight_bit(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    image = image.reduce(max(1, min(image.size) // short_side))
    alpha = image.getchannel("A") if image.mode in ("RGBA", "LA") else None
    colours = _srgb(image.convert(image.mode[:-1]) if alpha else image, profile)
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    return Decoded(colours, alpha, (width, height), whitened is not None)


def _whitened(mask: Image.Image) -> Image.Image | None:
    """A mask of labels (0 and 1) or of colours on black, with those as white. None for one that is in shades."""
    if mask.mode in ("1", "F"):
        return None
    if mask.mode == "L" or mask.mode.startswith("I"):
        values = np.asarray(mask)
        if mask.mode != "L" and _LARGEST_LABEL < values.max() <= 255:  # Eight bits' worth of shades in a deeper file.
            return Image.fromarray(values.clip(0).astype(np.uint8))
    else:
        channels = np.asarray(mask.convert("RGBA"))
        values = channels[..., :3].max(axis=2) * (channels[..., 3] > 0)
        marked = values > _LARGEST_LABEL
        greyish = channels[..., :3].min(axis=2) >= values // 2
        if marked.any() and not (marked & greyish).any():
            if len(np.unique(values)) > _MOST_FLAT_SHADES:  # Soft edges keep their shades.
                return Image.fromarray(values)
            return Image.fromarray(marked.astype(np.uint8) * 255)
    if 0 < values.max() <= _LARGEST_LABEL:
        return Image.fromarray((values > 0).astype(np.uint8) * 255)
    return None


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with garbled EXIF as it is stored.
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """As L, LA, RGB, RGBA or CMYK."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white.
        values = np.asarray(image)
        white = 65535
        if image.mode == "F":
            white = 1 if values.max() <= 2 else 255
        scaled = np.multiply(values, 255 / white, dtype=np.float32)
        grey = Image.fromarray(scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
        return grey
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass  # Viewers too ignore a profile that is damaged, or is for other channels than the picture's.
    return image if image.mode == "RGB" else image.convert("RGB")


class _PixelBudget:
    """Makes threads take turns at large pictures. One larger than the whole budget is decoded alone."""

    def __init__(self) -> None:
        self._held = 0
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + pixels <= PIXELS_DECODED_AT_ONCE)
            self._held += pixels
        try:
            yield
        finally:
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()


_budget = _PixelBudget()
