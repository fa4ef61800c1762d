"""Folders to write in: checked before any work, held by one command, and gone again if they stay empty."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import BadInput
from trainer.run_files import LOCK


def check_folder(folder: Path, remedy: str) -> None:
    """Refuses a place that cannot be made a folder and written to. Writes nothing."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            folder.stat()
    except OSError as error:
        raise BadInput(f"{folder} cannot be written: {error.strerror}.", remedy) from None
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.exists():
        raise BadInput(f"{folder} cannot be written: {nearest} is a link to nothing.", remedy)
    if not nearest.is_dir():
        raise BadInput(f"{folder} cannot be written: {nearest} is a file, not a folder.", remedy)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"{folder} cannot be written: {os.strerror(errno.EACCES)}.", remedy)


@contextmanager
def provisional(folder: Path) -> Iterator[None]:
    """At the end, removes the folder and its parents, as far as they are new and empty."""
    new = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    try:
        yield
    finally:
        for place in new:
            remove_if_empty(place)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def locked(folder: Path, tidy: bool = False) -> Iterator[bool]:
    """Yields whether this process got the folder to itself.

    The folder is left as it was found. With `tidy`, the file of a holder that was killed goes too.
    """
    path = folder.absolute() / LOCK
    with provisional(path.parent):
        was_there, lock = path.exists(), FileLock(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except (Timeout, FileNotFoundError):  # the second: its holder has just removed the folder
            pass
        # Its last holder may have removed the file between our opening and locking it.
        is_ours = lock.is_locked and path.exists()
        try:
            yield is_ours
        finally:
            if is_ours and (tidy or not was_there):
                with suppress(OSError):
                    path.unlink()
            lock.release()
