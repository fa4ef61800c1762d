"""Decodes each picture once, to prove it whole and learn its size, and remembers that between runs."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from trainer.data.example import Stored
from trainer.data.framing import mask_weights
from trainer.data.pictures import Unreadable, decode
from trainer.errors import BadInput
from trainer.events import progress
from trainer.files import appearing_whole

# A name that no file of the user's has: the cache folder may be any folder of theirs.
INDEX_NAME = ".fitbooth-pictures.json"
INDEX_VERSION = 1

_FIRST_INDEX_NAME = "pictures.json"
_CHECKED_SIDE = 64
_MOST_THREADS = 16


class Facts(NamedTuple):
    digest: str
    width: int
    height: int
    transparent: bool
    black: bool


class Index:
    """What is known of the pictures' files, by their place and a stamp that changes with their content."""

    def __init__(self, cache_folder: Path) -> None:
        self._folder = cache_folder
        self._known = _read_index(cache_folder / INDEX_NAME) or _read_index(cache_folder / _FIRST_INDEX_NAME)
        self._has_news = False

    def inspect(self, pictures: Iterable[Stored]) -> dict[Stored, Facts | str]:
        """Each picture's facts, or what is wrong with it. Only what is not known yet is decoded."""
        results: dict[Stored, Facts | str] = {}
        new: list[tuple[Stored, str, str]] = []
        for stored in dict.fromkeys(pictures):
            try:
                place, stamp = stored.identity()
            except OSError as error:
                results[stored] = f"cannot be read: {error.strerror}"
                continue
            if place in self._known and self._known[place][0] == stamp:
                results[stored] = self._known[place][1]
            else:
                new.append((stored, place, stamp))
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        waiting: deque[tuple[Stored, str, str, Future[Facts | str]]] = deque()
        with progress("Checking pictures", len(new)) as advance, ThreadPoolExecutor(threads) as pool:
            for number, (stored, place, stamp) in enumerate(new, 1):
                waiting.append((stored, place, stamp, pool.submit(_inspect, stored)))
                # A short queue keeps memory flat and lets Ctrl-C through at once.
                while len(waiting) > 2 * threads or (waiting and number == len(new)):
                    stored, place, stamp, future = waiting.popleft()
                    results[stored] = facts = future.result()
                    if isinstance(facts, Facts):
                        self._known[place], self._has_news = (stamp, facts), True
                    advance()
        return results

    def recall(self, stored: Stored) -> Facts | None:
        """Its facts, if it has not changed since they were learned. Raises OSError if it is gone."""
        place, stamp = stored.identity()
        known_stamp, facts = self._known.get(place, (None, None))
        return facts if known_stamp == stamp else None

    def learn(self, stored: Stored) -> Facts | str:
        """Decodes one picture on the caller's thread, and reports no progress. Raises OSError if it is gone."""
        place, stamp = stored.identity()
        facts = _inspect(stored)
        if isinstance(facts, Facts):
            self._known[place], self._has_news = (stamp, facts), True
        return facts

    def save(self) -> None:
        """Writes the index into the cache folder, if anything was learned."""
        if not self._has_news:
            return
        try:
            with appearing_whole(self._folder / INDEX_NAME, durable=False) as partial, partial.open("w") as file:
                json.dump({"version": INDEX_VERSION, "pictures": self._known}, file)
            self._has_news = False
        except (FileExistsError, NotADirectoryError):
            raise BadInput(f"{self._folder} is not a folder.", "Name a folder in cache_dir.") from None
        except PermissionError as error:
            raise BadInput(
                f"{self._folder} cannot be written: {error.strerror}.", "Choose another cache_dir."
            ) from None


def _inspect(stored: Stored) -> Facts | str:
    try:
        picture = decode(stored, _CHECKED_SIDE)
        with stored.open() as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except Unreadable as error:
        return str(error)
    if picture.is_whitened:
        digest += " whitened"  # Caches go by the digest, and may hold this mask as it was stored.
    transparent = picture.alpha is not None and picture.alpha.getextrema() != (255, 255)
    return Facts(digest, *picture.size, transparent, black=mask_weights(picture).getbbox() is None)


def _read_index(path: Path) -> dict[str, tuple[str, Facts]]:
    """An index that is absent, damaged or of another version is simply made again."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != INDEX_VERSION:
            return {}
        return {place: (stamp, Facts(*facts)) for place, (stamp, facts) in saved["pictures"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
