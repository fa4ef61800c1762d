"""Keeps what a recipe names inside the page's folders."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from trainer.recipe.schema import Recipe
from trainer.ui.folders import Folders
from trainer.ui.pictures.confinement import resolve_pictures

# Text in the schema, because each is a hub id or a path.
_ID_OR_PATH = {"model", "dataset", "training_adapter", "vae", "text_encoder", "text_encoder_2", "configs"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w. -]*)*")


def check_recipe(recipe: Recipe, folders: Folders, base: Path | None = None) -> None:
    """Raises `Outside` if it names, or its folders link to, anything else. Its relative paths start at `base`."""
    base = base or folders.home
    for path, key in dict.fromkeys(_paths(recipe, base)):
        check_place(key, path, folders, base)


def check_place(key: str | int, name: str | Path, folders: Folders, base: Path | None = None) -> None:
    """The same for one key's value, with all that a command reads because of it."""
    if key in ("images", "dataset"):
        resolve_pictures(folders, name, base)
    else:
        folders.resolve_tree(name, base)


def check_model(name: str, folders: Folders, base: Path | None = None) -> None:
    """The same for one hub id or path."""
    if _is_path(name, base or folders.home):
        folders.resolve_tree(name, base)


def check_base(recipe: Recipe, folders: Folders, starts: Sequence[Path]) -> None:
    """Only what drawing from a run reads. Each path counts from every one of `starts` at which it exists."""
    for start in (*starts, folders.home):
        for path, _ in _paths([recipe.base, recipe.samples, recipe.model], start, "model"):
            if os.path.lexists(start / path.expanduser()):
                folders.resolve_tree(path, start)


def _paths(value: object, base: Path, key: str = "") -> Iterator[tuple[Path, str]]:
    """Each with its key's name."""
    if isinstance(value, BaseModel):
        for name, inner in value:
            yield from _paths(inner, base, name)
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, base, key)
    elif isinstance(value, Path) or (isinstance(value, str) and key in _ID_OR_PATH and _is_path(value, base)):
        yield Path(value), key


def _is_path(name: str, base: Path) -> bool:
    return not _HUB_ID.fullmatch(name) or os.path.lexists(base / name)
