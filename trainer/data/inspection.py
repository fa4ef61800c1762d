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
from trainer.files import appearing_whole
from trainer.terminal import progress

INDEX_NAME = "pictures.json"
INDEX_VERSION = 1

_CHECKED_SIDE = 64
_MOST_THREADS = 16


class Facts(NamedTuple):
    digest: str
    width: int
    height: int
    transparent: bool
    black: bool


def inspect_all(pictures: Iterable[Stored], folder: Path, remember: bool) -> dict[Stored, Facts | str]:
    """Each picture's facts, or what is wrong with it."""
    index = _read_index(folder / INDEX_NAME)
    results: dict[Stored, Facts | str] = {}
    new: list[tuple[Stored, str, str]] = []
    for stored in dict.fromkeys(pictures):
        try:
            place, stamp = stored.identity()
        except OSError as error:
            results[stored] = f"cannot be read: {error.strerror}"
            continue
        if place in index and index[place][0] == stamp:
            results[stored] = index[place][1]
        else:
            new.append((stored, place, stamp))
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    waiting: deque[tuple[Stored, str, str, Future[Facts | str]]] = deque()
    with progress("Checking pictures", len(new)) as advance, ThreadPoolExecutor(threads) as pool:
        for number, (stored, place, stamp) in enumerate(new, 1):
            waiting.append((stored, place, stamp, pool.submit(_inspect, stored)))
            # A short queue keeps memory flat and lets Ctrl-C through at once.
            while len(waiting) > (2 * threads if number < len(new) else 0):
                stored, place, stamp, future = waiting.popleft()
                results[stored] = facts = future.result()
                if isinstance(facts, Facts):
                    index[place] = stamp, facts
                advance()
    if remember and any(isinstance(results[stored], Facts) for stored, _, _ in new):
        with appearing_whole(folder / INDEX_NAME, durable=False) as partial, partial.open("w") as file:
            json.dump({"version": INDEX_VERSION, "pictures": index}, file)
    return results


def _inspect(stored: Stored) -> Facts | str:
    try:
        picture = decode(stored, _CHECKED_SIDE)
        with stored.open() as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except Unreadable as error:
        return str(error)
    transparent = picture.alpha is not None and picture.alpha.getextrema() != (255, 255)
    return Facts(digest, *picture.size, transparent, black=mask_weights(picture).getbbox() is None)


def _read_index(path: Path) -> dict[str, tuple[str, Facts]]:
    """An index that is absent, damaged or of another version is simply made again."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != INDEX_VERSION:
            return {}
        return {place: (stamp, Facts(*facts)) for place, (stamp, facts) in saved["pictures"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
