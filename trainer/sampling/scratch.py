"""Where `sample` keeps embeddings and latents between its stages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from trainer.files import sweep_partials
from trainer.store.places import locked, remove_if_empty

_NAME = ".fitbooth-cache"
_ENTRY = re.compile(r"[0-9a-f]{64}")


@contextmanager
def scratch_in(out: Path) -> Iterator[Path]:
    """The first that no other command is using. It outlives a failure, so that the same command can go on from it."""
    for number in count(1):
        folder = out / (_NAME if number == 1 else f"{_NAME}-{number}")
        if folder.is_symlink() or folder.is_file():
            continue
        with locked(folder, tidy=True) as is_free:
            if not is_free:
                continue
            yield folder
            _empty(folder)
        remove_if_empty(folder)
        return


def _empty(folder: Path) -> None:
    for cache in folder.glob("*-v*/"):
        sweep_partials(cache)
        for entry in cache.iterdir():
            if _ENTRY.fullmatch(entry.name):
                entry.unlink()
        remove_if_empty(cache)
