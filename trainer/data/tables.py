"""Sources read through the datasets library: a hub id, a parquet file or a folder."""

import glob
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from trainer.data import captions
from trainer.data.example import Entry, Findings, Stored
from trainer.data.folders import find_masks
from trainer.data.pictures import StoredFile
from trainer.errors import BadInput
from trainer.recipe.schema import Source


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


def is_local(dataset: str) -> bool:
    """False for what could be a hub id."""
    could_be_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", dataset) and not dataset.lower().endswith(".parquet")
    return os.path.exists(dataset) or not could_be_id


def list_dataset(source: Source, masked: bool, findings: Findings) -> list[Entry]:
    assert source.dataset is not None
    title = os.path.basename(os.path.abspath(source.dataset)) if is_local(source.dataset) else source.dataset
    dataset = _load(source, title)
    texts = _caption_cells(dataset, source, title)
    column = dataset.data.column(source.image_column)
    place = f"{source.dataset}:{source.config}:{source.split}:{source.image_column}"
    masks = find_masks(source, {}, findings) if masked else None
    entries = []
    for row, (cell, text) in enumerate(zip(column, texts, strict=True)):
        path = cell["path"].as_py() if cell.is_valid else None
        name = f"{title} row {row}" + (f" ({os.path.basename(path)})" if path else "")
        picture: Stored = StoredRow(column, row, place, dataset._fingerprint)
        if path and not cell["bytes"].is_valid:
            if "://" in path:
                findings.problems.append(f"{name} is a link, not a picture. Download the pictures first.")
                continue
            picture = StoredFile(os.path.abspath(path))
        try:
            caption = captions.cell_caption(text)
        except ValueError as error:
            findings.problems.append(f"{name}: {error}.")
            continue
        mask = masks.of(os.path.basename(path) if path else str(row)) if masks else None
        stored_mask = StoredFile(mask) if mask else None
        entries.append(Entry(name, picture, stored_mask, caption or None, source.prompt, source.repeats))
    return entries


def _load(source: Source, title: str) -> Any:
    import datasets

    # Otherwise the library calls its download counter even for a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name = str(source.dataset)
    try:
        if any(Path(name, mark).is_file() for mark in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, datasets.DatasetDict):
                if source.split not in dataset:
                    raise ValueError(f"it has no split {source.split}, only {', '.join(dataset)}")
                dataset = dataset[source.split]
        elif os.path.isfile(name):
            dataset = datasets.load_dataset("parquet", data_files=glob.escape(name), split=source.split)
        else:
            dataset = datasets.load_dataset(name, source.config, split=source.split)
    except Exception as error:  # The library passes on whatever the hub, Arrow or a builder raises.
        raise BadInput(
            f"The dataset {title} cannot be loaded: {str(error.__cause__ or error).strip()[:400].rstrip('.')}.",
            "Check its name, `config` and `split`, and the network. For a private one, run `hf auth login`.",
        ) from None
    if source.image_column not in dataset.column_names:
        raise _no_column(dataset, title, source.image_column, "image_column")
    try:
        return dataset.cast_column(source.image_column, datasets.Image(decode=False))
    except (TypeError, ValueError, NotImplementedError):
        raise BadInput(
            f"The column `{source.image_column}` of {title} does not hold pictures.", "Set the source's `image_column`."
        ) from None


def _caption_cells(dataset: Any, source: Source, title: str) -> list[object]:
    wanted = [source.caption_column] if source.caption_column else captions.COLUMNS
    column = captions.find_column(dataset.column_names, wanted) if source.captions else None
    if column is None:
        if source.captions and (source.caption_column or source.prompt is None):
            raise _no_column(dataset, title, "` or `".join(wanted), "caption_column")
        return [None] * len(dataset)
    cells = dataset.data.column(column).to_pylist()
    if labels := getattr(dataset.features[column], "names", None):
        return [labels[cell] if cell is not None and cell >= 0 else None for cell in cells]
    return cells


def _no_column(dataset: Any, title: str, column: str, key: str) -> BadInput:
    return BadInput(
        f"The dataset {title} has no column `{column}`, only {', '.join(dataset.column_names)}.",
        f"Set the source's `{key}`.",
    )
