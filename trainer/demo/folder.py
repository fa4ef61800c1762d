"""Owning the demo's folder: never someone else's, and one demo at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import BadInput
from trainer.files import sweep_partials

MARKER = ".fitbooth-demo"
_REMEDY = "Name a new or empty folder: fitbooth demo DIR."


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / MARKER).exists() and any(folder.iterdir()):
            raise BadInput(f"{folder} is not empty, and the demo did not make it.", _REMEDY)
        (folder / MARKER).touch()
        lock = FileLock(folder.resolve() / ".fitbooth-lock").acquire(blocking=False)
    except Timeout:
        raise BadInput(f"Another demo is using {folder}.", _REMEDY) from None
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise BadInput(f"{folder} cannot be used as a folder: {error.strerror}.", _REMEDY) from None
    with lock:
        sweep_partials(folder)
        yield
