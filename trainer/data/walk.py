"""The files under a folder, without the clutter, and their names in messages."""

import os
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from trainer import run_files
from trainer.data import pictures
from trainer.data.example import Findings

_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"})

MayRead = Callable[[str], bool]
"""Asked of each path that could lead out of a folder, such as a link."""


def anywhere(path: str) -> bool:
    return True


def walk(root: Path, excluded: Collection[Path], findings: Findings, may_read: MayRead = anywhere) -> dict[str, str]:
    """Each file's real path by its path from `root`, in an order and spelling that is the same on every system."""
    files: dict[str, str] = {}
    shut_out = {os.path.realpath(folder) for folder in excluded}

    def visit(folder: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            findings.problems.append(f"{shown(root, prefix)} cannot be read: {error.strerror}.")
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            name = prefix + unicodedata.normalize("NFC", entry.name)
            if entry.is_symlink() and not may_read(entry.path):
                findings.problems.append(
                    f"{shown(root, name)} is a link that leads out of the folders that may be read. "
                    "Replace it with a copy."
                )
            elif not os.path.isdir(entry):
                if name in files:  # Two names can differ in nothing but their Unicode form.
                    name = f"{name[: -len(suffix(name))]} (2){suffix(name)}"
                files[name] = entry.path
            elif (real := os.path.realpath(entry)) in shut_out or real in ancestors:
                continue
            elif all(os.path.isfile(os.path.join(real, mark)) for mark in (run_files.RECIPE, run_files.METRICS)):
                findings.skipped.append(f"{shown(root, name)}/ (another run's folder)")
            else:
                visit(real, f"{name}/", (*ancestors, real))

    visit(os.path.realpath(root), "", (os.path.realpath(root),))
    return dict(sorted(files.items()))


def shown(root: Path, name: str) -> str:
    """A name for messages and reports, which tells nothing of where the folder is."""
    return f"{os.path.basename(os.path.abspath(root))}/{name}".encode(errors="replace").decode()


def some(names: Sequence[str], between: str = ", ", most: int = 5) -> str:
    """The first few of a list that may be long, and how many more there are."""
    if len(names) <= most:
        return between.join(names)
    return f"{between.join(names[:most])} and {len(names) - most:,} more"


def suffix(name: str) -> str:
    return name[len(stem(name)) :].lower()


def stem(name: str) -> str:
    """The name, with its folders, less its ending. `splitext` would take a fifth of a large folder's time."""
    start, dot, ending = name.rpartition(".")
    return start if dot and "/" not in ending else name


def is_picture(name: str) -> bool:
    return suffix(name) in pictures.SUFFIXES
