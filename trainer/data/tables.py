"""A source's `dataset`: a hub id, a parquet file or a folder, as the datasets library understands them."""

import glob
import io
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.data import captions
from trainer.data.confinement import may_read
from trainer.data.conventions import sort_out
from trainer.data.example import Entry, Findings, Stored
from trainer.data.folders import Folder
from trainer.data.masks import find_masks
from trainer.data.pictures import StoredFile
from trainer.data.walk import is_picture, shown, suffix, walk
from trainer.errors import BadInput
from trainer.recipe.schema import Data, Source

# The words by which the library knows a split's folder.
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True, slots=True, eq=False)
class StoredRow:
    """A cell of an Arrow column, which is memory-mapped and immutable."""

    column: Any
    row: int
    place: str
    fingerprint: str

    def open(self) -> BinaryIO:
        cell = self.column[self.row].as_py()
        return io.BytesIO((cell and cell["bytes"]) or b"")

    def identity(self) -> tuple[str, str]:
        return f"{self.place}#{self.row}", self.fingerprint


class RowPicture(NamedTuple):
    row: int
    name: str
    picture: Stored
    mask_name: str
    """The picture's file name or, where it has none, its row number."""


def is_local(dataset: str) -> bool:
    """False for what could be a hub id."""
    could_be_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", dataset) and not dataset.lower().endswith(".parquet")
    return os.path.exists(dataset) or not could_be_id


def list_dataset(source: Source, data: Data, excluded: Collection[Path], findings: Findings) -> list[Entry]:
    """The pictures of the source's split."""
    is_picture_folder = _holds_loose_pictures(source)
    if is_picture_folder and not _needs_the_library(source):
        return _list_picture_folder(source, data, excluded, findings)
    dataset = load_table(source, "imagefolder" if is_picture_folder else None)
    wanted = _caption_columns(dataset, source)
    cells = {column: column_cells(dataset, column) for column in wanted}
    pictures = list(row_pictures(dataset, source, findings))
    names = list(dict.fromkeys(each.mask_name for each in pictures))
    masks = find_masks(names, {}, source.masks, findings) if data.masked_loss else {}
    entries = []
    for row, name, picture, mask_name in pictures:
        try:
            texts = (captions.cell_caption(cells[column][row], data.caption_lines) for column in wanted)
            caption = next(filter(None, texts), None)
        except ValueError as error:
            findings.problems.append(f"{name}: {error}.")
            continue
        entries.append(Entry(name, picture, masks.get(mask_name), caption, source.prompt, source.repeats))
    return entries


def load_table(source: Source, builder: str | None = None) -> Any:
    """The source's split, with its pictures left undecoded. Without `builder`, the library guesses the format."""
    import datasets

    # Otherwise the library calls its download counter even for a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, title = str(source.dataset), _title(source)
    try:
        if any(Path(name, mark).is_file() for mark in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, datasets.DatasetDict):
                if source.split not in dataset:
                    raise ValueError(f"it has no split {source.split}, only {', '.join(dataset)}")
                dataset = dataset[source.split]
        elif os.path.isfile(name):
            dataset = datasets.load_dataset("parquet", data_files=glob.escape(name), split=source.split)
        elif builder and source.config is None:
            dataset = datasets.load_dataset(builder, data_dir=name, split=source.split)
        else:
            dataset = datasets.load_dataset(name, source.config, split=source.split)
    except Exception as error:  # The library passes on whatever the hub, Arrow or a builder raises.
        raise BadInput(
            f"The dataset {title} cannot be loaded: {str(error.__cause__ or error).strip()[:400].rstrip('.')}.",
            "Check its name, `config` and `split`, and the network. For a private one, run `hf auth login`.",
        ) from None
    if source.image_column not in dataset.column_names:
        raise _no_column(dataset, source, source.image_column, "image_column")
    try:
        return dataset.cast_column(source.image_column, datasets.Image(decode=False))
    except (TypeError, ValueError, NotImplementedError):
        raise BadInput(
            f"The column `{source.image_column}` of {title} does not hold pictures.", "Set the source's `image_column`."
        ) from None


def row_pictures(dataset: Any, source: Source, findings: Findings) -> Iterator[RowPicture]:
    """Each row's picture, whether the table holds its bytes or its path."""
    column, title = dataset.data.column(source.image_column), _title(source)
    place = f"{source.dataset}:{source.config}:{source.split}:{source.image_column}"
    for row, cell in enumerate(column):
        path = cell["path"].as_py() if cell.is_valid else None
        stored = StoredRow(column, row, place, dataset._fingerprint)
        if not path:
            yield RowPicture(row, f"{title} row {row}", stored, str(row))
            continue
        name = f"{title} row {row} ({os.path.basename(path)})"
        if cell["bytes"].is_valid:
            yield RowPicture(row, name, stored, os.path.basename(path))
        elif "://" in path:
            findings.problems.append(f"{name} is a link, not a picture. Download the pictures first.")
        elif not may_read(path):
            findings.problems.append(f"{name} is outside the folders that the page was started with. Move it into one.")
        else:
            yield RowPicture(row, name, StoredFile(os.path.abspath(path)), os.path.basename(path))


def column_cells(dataset: Any, column: str) -> list[object]:
    """A column's values, with class labels as their names."""
    cells = dataset.data.column(column).to_pylist()
    if labels := getattr(dataset.features[column], "names", None):
        return [labels[cell] if cell is not None and cell >= 0 else None for cell in cells]
    return cells


def _holds_loose_pictures(source: Source) -> bool:
    """The library goes by the commonest file type, so caption files would make this a dataset of text."""
    if not os.path.isdir(str(source.dataset)):
        return False
    names = walk(Path(str(source.dataset)), [], Findings())
    packed = (name for name in names if suffix(name) in (".parquet", ".arrow", ".tar", ".zip"))
    return any(map(is_picture, names)) and all(name.endswith("metadata.parquet") for name in packed)


def _needs_the_library(source: Source) -> bool:
    """For a configuration, a slice of a split, a second column of pictures, or labels from folder names."""
    is_plain = source.config is None and source.split in _SPLIT_FOLDERS
    return not is_plain or source.image_column != "image" or source.caption_column == "label"


def _list_picture_folder(source: Source, data: Data, excluded: Collection[Path], findings: Findings) -> list[Entry]:
    root = Path(str(source.dataset))
    folder = Folder.read(root, sort_out(walk(root, excluded, findings)), source, data, findings)
    splits = {picture: _split_of(picture) for picture in folder.pictures}
    if not any(splits.values()):
        splits = dict.fromkeys(splits, "train")
    if splits and source.split not in splits.values():
        present = ", ".join(dict.fromkeys(filter(None, splits.values())))
        raise BadInput(f"The dataset {_title(source)} has no split {source.split}, only {present}.", "Set `split`.")
    if source.caption_column and source.captions and not folder.captions:
        raise BadInput(
            f"The dataset {_title(source)} has no captions, so no column `{source.caption_column}`.",
            "Put a metadata.jsonl with that column beside the pictures, or leave the caption column out.",
        )
    chosen = [picture for picture in folder.pictures if splits[picture] == source.split]
    findings.skipped += [f"{shown(root, name)} (in no split's folder)" for name in splits if splits[name] is None]
    if not folder.listed.isdisjoint(chosen):  # As in the library, a table says which pictures belong to the dataset.
        findings.skipped += [
            f"{shown(root, name)} (not in the metadata)" for name in chosen if name not in folder.listed
        ]
        chosen = [picture for picture in chosen if picture in folder.listed]
    return [folder.entry(picture, source.prompt, source.repeats) for picture in chosen]


def _split_of(picture: str) -> str | None:
    words = re.split(r"[-._ 0-9/]+", picture.rpartition("/")[0])
    return next((split for split, names in _SPLIT_FOLDERS.items() if not set(names).isdisjoint(words)), None)


def _caption_columns(dataset: Any, source: Source) -> list[str]:
    if not source.captions:
        return []
    wanted = [source.caption_column] if source.caption_column else captions.COLUMNS
    columns = captions.find_columns(dataset.column_names, wanted)
    if not columns and (source.caption_column or source.prompt is None):
        raise _no_column(dataset, source, "` or `".join(wanted[:3]), "caption_column")
    return columns


def _title(source: Source) -> str:
    name = str(source.dataset)
    return os.path.basename(os.path.abspath(name)) if is_local(name) else name


def _no_column(dataset: Any, source: Source, column: str, key: str) -> BadInput:
    return BadInput(
        f"The dataset {_title(source)} has no column `{column}`, only {', '.join(dataset.column_names)}.",
        f"Set the source's `{key}`.",
    )
