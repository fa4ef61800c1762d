"""What `--overwrite` keeps: the old caption files and, until it has finished, the pictures that it has done."""

import json
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from trainer.files import appearing_whole
from trainer.store.places import remove_if_empty

# Hidden, so that training does not look into it.
FOLDER = ".replaced-captions"


class ReplacedCaptions:
    """Each pass over the pictures has a numbered folder. The same `job` goes on in the last, if that is unfinished."""

    def __init__(self, photos: Path, job: str) -> None:
        numbers = [int(path.name) for path in (photos / FOLDER).glob("*") if path.name.isdecimal()]
        last, journal = max(numbers, default=0), f".unfinished-{job}"
        is_unfinished = (photos / FOLDER / str(last) / journal).is_file()
        self.folder = photos / FOLDER / str(last if is_unfinished else last + 1)
        self._journal = self.folder / journal
        self.done: set[str] = set()
        for line in self._journal.read_bytes().splitlines() if is_unfinished else ():
            with suppress(ValueError):  # a kill may have cut it short
                self.done.add(json.loads(line))

    def keep(self, sidecar: Path, subfolder: Path) -> None:
        """Never over a copy that is there: after a kill, that is the one with the user's text."""
        first = self.folder / subfolder / sidecar.name
        places = (first.with_name(f"{first.name}.{number}") if number > 1 else first for number in count(1))
        self._note("")
        with appearing_whole(next(place for place in places if not os.path.lexists(place))) as hidden:
            shutil.copyfile(sidecar, hidden)

    def mark_done(self, picture: str) -> None:
        self._note(f"\n{json.dumps(picture)}")

    def finish(self) -> None:
        self._journal.unlink(missing_ok=True)
        remove_if_empty(self.folder)
        remove_if_empty(self.folder.parent)

    def _note(self, text: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._journal.open("a", encoding="ascii") as journal:
            journal.write(text)
