"""Owning the demo's folder: never someone else's, and one demo at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import BadInput
from trainer.files import sweep_partials
from trainer.run_files import LOCK
from trainer.store.places import check_folder, locked

MARKER = ".fitbooth-demo"
_REMEDY = "Name a new or empty folder: fitbooth demo DIR."


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    check_folder(folder, _REMEDY)
    with locked(folder) as is_free:
        if not is_free:
            raise BadInput(f"Another demo is using {folder}.", _REMEDY)
        if not (folder / MARKER).exists():
            if any(path.name != LOCK for path in folder.iterdir()):
                raise BadInput(f"{folder} is not empty, and the demo did not make it.", _REMEDY)
            (folder / MARKER).touch()
        sweep_partials(folder)
        yield
