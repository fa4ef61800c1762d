"""Files and folders that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import webencodings

from trainer.errors import BadInput

PARTIAL_SUFFIX = ".fitbooth-partial"
SAFETENSORS_SUFFIXES = (".safetensors", ".sft")


@contextmanager
def appearing_whole(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at, and renames it to `path` on success.

    `durable` flushes it to the disk first. What is checked on reading and can be rebuilt needs no flush.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_beside(path)
    try:
        yield partial
        if durable:
            _flush(partial)
        if path.is_dir() and partial.is_dir():
            remove_whole(path)
        os.replace(partial, path)
    finally:
        _remove(partial)


def write_text(path: Path, text: str) -> None:
    with appearing_whole(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def read_text(path: Path, limit: int) -> str:
    """Reads a file that a person saved: UTF-8, with or without a BOM, or UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than the limit of {limit:,} bytes.", "Check that it is the right file.")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not Unicode text.", "Save it as UTF-8.") from None
    return text


def remove_whole(path: Path) -> None:
    """Renames before deleting, so that a kill cannot leave half a folder under its real name."""
    doomed = _hidden_beside(path)
    os.replace(path, doomed)
    _remove(doomed)


def sweep_partials(folder: Path) -> None:
    """Removes what killed writers left behind. Only for a folder that no other process is writing to."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _remove(path)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fitbooth"


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def _flush(path: Path) -> None:
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
