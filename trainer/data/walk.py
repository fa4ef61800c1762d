"""The files under a folder, without the clutter, and finding one file by another's name."""

import os
import posixpath
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

from trainer.data import pictures
from trainer.data.example import Findings

_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"})


def walk(root: Path, excluded: Collection[Path], findings: Findings) -> dict[str, str]:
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
            if not os.path.isdir(entry):
                # Two names can differ in nothing but their Unicode form.
                files[name if name not in files else f"{name[: -len(suffix(name))]} (2){suffix(name)}"] = entry.path
            elif (real := os.path.realpath(entry)) in shut_out or real in ancestors:
                continue
            elif all(os.path.isfile(os.path.join(real, mark)) for mark in ("recipe.yaml", "metrics.jsonl")):
                findings.skipped.append(f"{shown(root, name)}/ (another run's folder)")
            else:
                visit(real, f"{name}/", (*ancestors, real))

    visit(os.path.realpath(root), "", (os.path.realpath(root),))
    return dict(sorted(files.items()))


def shown(root: Path, name: str) -> str:
    """A name for messages and reports, which tells nothing of where the folder is."""
    return f"{os.path.basename(os.path.abspath(root))}/{name}".encode(errors="replace").decode()


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def is_picture(name: str) -> bool:
    return suffix(name) in pictures.SUFFIXES


class Companions:
    """Files that belong to pictures: `a.jpg.txt` or `a.txt` for `a.jpg`, in any letter case, the same one first."""

    def __init__(self, owners_and_files: Iterable[tuple[str, str]]) -> None:
        self._exact: dict[str, str] = {}
        for owner, file in owners_and_files:
            self._exact.setdefault(owner, file)
        self._folded = {owner.casefold(): file for owner, file in reversed(self._exact.items())}
        self._used: set[str] = set()

    def of(self, picture: str) -> str | None:
        names = (picture, stem(picture))
        matches = [self._exact.get(name) for name in names] + [self._folded.get(name.casefold()) for name in names]
        found = [match for match in matches if match]
        self._used.update(found)
        return found[0] if found else None

    def unused(self) -> list[str]:
        return [file for file in self._exact.values() if file not in self._used]
