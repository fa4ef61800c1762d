"""A folder of pictures as people keep it: subfolders, caption files, tables, masks and kohya's names."""

import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from trainer.data import captions, metadata
from trainer.data.example import Entry, Findings
from trainer.data.pictures import StoredFile
from trainer.data.walk import Companions, is_picture, shown, stem, suffix, walk
from trainer.errors import BadInput
from trainer.recipe.schema import Source

_MASK_ENDING = "-masklabel"
# Not `2024_holiday`, `01_raw`, `12_05_2024`, or a camera's `100_PANA`.
_KOHYA_FOLDER = re.compile(r"([1-9][0-9]{0,2})_(?!PANA$|FUJI$)(.*[^\W\d_].*)")


def list_folder(
    source: Source, masked: bool, excluded: Collection[Path], findings: Findings, limit: int | None = None
) -> list[Entry]:
    """The first `limit` pictures, in name order."""
    assert source.images is not None
    root = source.images
    files = walk(root, excluded, findings)
    beside = {name: path for name, path in files.items() if is_picture(name) and stem(name).endswith(_MASK_ENDING)}
    names = [name for name in files if is_picture(name) and name not in beside]
    findings.skipped += [f"{shown(root, name)} (not a picture)" for name in files if not _has_a_use(name)]
    own = _captions(source, files, names, limit, findings) if source.captions else {}
    masks = find_masks(source, beside, findings) if masked else Companions([])
    entries = []
    kohya_folders = {folder: _kohya_folder(root, folder) for folder in map(posixpath.dirname, names)}
    for name in names[:limit]:
        repeats, prompt = kohya_folders[posixpath.dirname(name)] or (1, None)
        mask = masks.of(name)
        entries.append(
            Entry(
                name=shown(root, name),
                picture=StoredFile(files[name]),
                mask=StoredFile(mask) if mask else None,
                caption=own.get(name),
                prompt=prompt if source.prompt is None else source.prompt,
                repeats=source.repeats * repeats,
            )
        )
    if limit is None:
        for repeats, prompt in dict.fromkeys(filter(None, kohya_folders.values())):
            findings.notes.append(f"The folder name `{repeats}_{prompt}` repeats its pictures {repeats} times.")
    return entries


def find_masks(source: Source, beside: dict[str, str], findings: Findings) -> Companions:
    files = beside | (walk(source.masks, [], findings) if source.masks else {})
    return Companions((stem(name).removesuffix(_MASK_ENDING), path) for name, path in files.items() if is_picture(name))


def _has_a_use(name: str) -> bool:
    return is_picture(name) or suffix(name) in captions.SUFFIXES or _is_table(name)


def _is_table(name: str) -> bool:
    return posixpath.basename(name).lower() in metadata.NAMES


def _kohya_folder(root: Path, folder: str) -> tuple[int, str] | None:
    """The repeats and prompt in the nearest name like `10_sks dog`, up to the source's own."""
    for part in reversed([os.path.basename(os.path.abspath(root)), *folder.split("/")]):
        if match := _KOHYA_FOLDER.fullmatch(part):
            return int(match[1]), match[2]
    return None


def _captions(
    source: Source, files: dict[str, str], names: list[str], limit: int | None, findings: Findings
) -> dict[str, str]:
    """A caption file comes before a table's row. An unreadable one counts as present, so that it is reported once."""
    assert source.images is not None
    root = source.images

    def report(error: BadInput, name: str) -> None:
        findings.problems.append(f"{error.cause.replace(str(Path(files[name])), shown(root, name))} {error.remedy}")

    rows: dict[str, str] = {}
    broken_tables = []
    for table in filter(_is_table, files):
        try:
            found, problems = metadata.read_metadata(Path(files[table]), source.caption_column)
        except BadInput as error:
            report(error, table)
            broken_tables.append(posixpath.dirname(table))
            continue
        findings.problems += [f"{shown(root, table)}, {problem}." for problem in problems]
        if not found:
            findings.skipped.append(f"{shown(root, table)} (no rows)")
        broken_tables += [posixpath.dirname(table)] * bool(problems)
        for name, caption in found.items():
            name = posixpath.normpath(posixpath.join(posixpath.dirname(table), name))
            if rows.setdefault(name, caption) != caption:
                findings.problems.append(f"{shown(root, table)} and another table differ on {name}. Keep one.")

    # Windows hides the ending, so people save `a.txt.txt`.
    sidecars = Companions(
        (stem(name).removesuffix(".txt"), name) for end in captions.SUFFIXES for name in files if suffix(name) == end
    )
    listed = Companions((name, name) for name in rows)
    own: dict[str, str] = {}
    for name in names[:limit]:
        sidecar, row = sidecars.of(name), listed.of(name)
        try:
            caption = (captions.read_caption(Path(files[sidecar])) if sidecar else "") or (rows[row] if row else "")
        except BadInput as error:
            report(error, sidecar or name)
            caption = "?"
        if caption or any(name.startswith(folder) for folder in broken_tables):
            own[name] = caption or "?"
        elif sidecar or row:
            findings.skipped.append(f"the caption of {shown(root, name)} (empty, so the prompt is used)")
    if limit is None:
        findings.skipped += [f"{shown(root, name)} (a caption with no picture)" for name in sidecars.unused()]
        findings.skipped += [
            f"{shown(root, posixpath.basename(name))} (in the metadata, but not found)" for name in listed.unused()
        ]
    return own
