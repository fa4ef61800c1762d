"""Captions kept in one table for a folder: metadata.jsonl or metadata.csv."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from trainer.data import captions
from trainer.errors import BadInput

NAMES = ("metadata.jsonl", "metadata.csv")
MAX_BYTES = 256 * 1024 * 1024

_FILE_COLUMNS = ("file_name", "image", "file", "path")
_LINES_BEFORE_HEADER = 20

Rows = Iterator[tuple[int, dict[str, object]]]


def read_metadata(path: Path, caption_column: str | None) -> tuple[dict[str, str], list[str]]:
    """Captions by path from the table's folder, and the table's problems."""
    text = captions.read_saved_text(path, MAX_BYTES)
    wanted = [caption_column] if caption_column else list(captions.COLUMNS)
    found: dict[str, str] = {}
    problems: list[str] = []
    has_column = False
    columns: dict[str, None] = {}
    for line, row in (_csv_rows if path.suffix.lower() == ".csv" else _json_rows)(text, problems):
        columns |= dict.fromkeys(row)
        column = captions.find_column(row, wanted)
        has_column |= column is not None
        name = row.get(captions.find_column(row, _FILE_COLUMNS) or "file_name")
        if not isinstance(name, str) or not name.strip():
            problems.append(f"line {line}: no `file_name`")
            continue
        name = posixpath.normpath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")))
        try:
            caption = captions.cell_caption(row[column] if column else None)
        except ValueError as error:
            problems.append(f"line {line}: {error}")
            continue
        if found.setdefault(name, caption) != caption:
            problems.append(f"line {line}: a second, different caption for {name}. Keep one")
    if columns and not has_column:
        raise BadInput(
            f"{path} has no column {' or '.join(wanted)}, only {', '.join(columns)[:200]}.",
            "Set the source's `caption_column`, or `captions: false`.",
        )
    return found, problems


def _json_rows(text: str, problems: list[str]) -> Rows:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.strip().lstrip("\ufeff"), strict=False)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            yield number, row
        else:
            problems.append(f'line {number}: not a JSON object like {{"file_name": "a.jpg", "text": "a dog"}}')


def _csv_rows(text: str, problems: list[str]) -> Rows:
    lines = io.StringIO(text, newline=None).readlines()
    start = _header(lines)
    if start is None:
        if text.strip():
            problems.append("line 1: no header with a `file_name` column. Start the file with `file_name,text`")
        return
    first, delimiter, header = start
    # Strict reading, which catches a quote left open, allows no space between a closing quote and the line's end.
    body = (re.sub(r'"[ \t]+$' if delimiter != "\t" else '" +$', '"', line) for line in lines[first + 1 :])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                problems.append(f"line {number}: more cells than the header. Quote a caption that holds `{delimiter}`")
            elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells[: len(header)]] != header:
                yield number, dict(zip(header, cells + [""] * len(header), strict=False))
            number = first + 2 + reader.line_num
    except csv.Error as error:
        problems.append(f"line {number}: {error}. Check its quotes")


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The header's line, delimiter and cells. Spreadsheets choose the delimiter by locale, and may add a title."""
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        splits = {d: next(csv.reader([line[:10_000]], delimiter=d, skipinitialspace=True), []) for d in ",;\t|"}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if captions.find_column(cells, _FILE_COLUMNS):
                while not cells[-1].strip():
                    cells.pop()
                return number, delimiter, [cell.strip() for cell in cells]
    return None
