"""Caption text: read, cleaned, given its trigger, and shuffled."""

import random
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from trainer.errors import BadInput
from trainer.files import read_text
from trainer.recipe.schema import Data
from trainer.seeds import derive_seed

MAX_CAPTION_BYTES = 64 * 1024
SUFFIXES = (".txt", ".caption")
COLUMNS = ("text", "caption", "prompt")

# Byte-order marks, control characters, and the colour codes of a captioner's redirected output.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ufeff\u200b\ud800-\udfff]")


def clean(text: str) -> str:
    """One line in one Unicode form, so that the editor which saved it makes no difference."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def read_saved_text(path: Path, limit: int) -> str:
    text = read_text(path, limit)
    if "\0" in text or text.startswith("{\\rtf"):
        raise BadInput(f"{path} is not plain text.", "Save it as plain text in UTF-8.")
    return text


def read_caption(path: Path) -> str:
    return clean(read_saved_text(path, MAX_CAPTION_BYTES))


def cell_caption(value: object) -> str:
    """The caption in a cell of a table. Of a list of captions, the first."""
    if isinstance(value, list):
        value = value[0] if value else None
    if not isinstance(value, str | int | float | None):
        raise ValueError("the caption is not text")
    text = "" if value is None else str(value)
    if len(text.encode(errors="replace")) > MAX_CAPTION_BYTES:
        raise ValueError(f"the caption is larger than the limit of {MAX_CAPTION_BYTES:,} bytes")
    return clean(text)


def find_column(columns: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is there, whatever its letter case and spacing."""
    by_name = {_plain(column): column for column in columns}
    return next((by_name[_plain(name)] for name in wanted if _plain(name) in by_name), None)


def with_trigger(caption: str, trigger: str | None) -> str:
    trigger = clean(trigger or "").rstrip(", ")
    if not trigger or _whole_word(trigger).search(caption):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def tag_order(caption: str, data: Data, seed: int, order: int) -> str:
    """The caption's shuffle number `order`."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    trigger = clean(data.trigger or "").rstrip(", ")
    leading = _whole_word(trigger).search(caption) if trigger else None
    trigger_tags = trigger.count(",") + 1 if leading and "," not in caption[: leading.start()] else 0
    kept = max(data.keep_tags, trigger_tags)
    moving = tags[kept:]
    random.Random(derive_seed(seed, "tags", caption, order)).shuffle(moving)
    return ", ".join(tags[:kept] + moving)


def _whole_word(word: str) -> re.Pattern[str]:
    # ASCII, because scripts without spaces put their letters right against a trigger.
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.ASCII)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", clean(column)).casefold()
