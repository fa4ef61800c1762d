"""A JSON file that stands alone, and shows by its own checksum whether it is still as we wrote it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.files import write_text
from trainer.seeds import digest
from trainer.store.places import check_folder

_LARGEST = 100_000_000
_REMEDY = "Give --out another name."


def check_sealed(path: Path) -> None:
    """Refuses a path that `write_sealed` would refuse. Writes nothing."""
    check_folder(path.parent, _REMEDY)
    if os.path.lexists(path) and not _is_sealed(path):
        raise BadInput(f"{path} already exists, and fitbooth did not write it or somebody has changed it.", _REMEDY)


def write_sealed(path: Path, content: Mapping[str, Any]) -> None:
    check_sealed(path)
    write_text(path, _text(content))


def _text(content: Mapping[str, Any]) -> str:
    plain = json.loads(json.dumps(content))
    plain.pop("checksum", None)
    return json.dumps(plain | {"checksum": digest(plain)}, indent=2) + "\n"


def _is_sealed(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST:
        return False
    stored = path.read_bytes()
    try:
        content = json.loads(stored)
    except ValueError:
        return False
    return isinstance(content, dict) and _text(content).encode() == stored
