"""kohya's folder names, `10_sks dog`: ten repeats, and a prompt. Cameras and albums number their folders too."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from trainer.data.captions import holds
from trainer.data.subject import is_identifier

_NUMBERED = re.compile(r"(0|[1-9][0-9]{0,2})_(.*[^\W\d_].*)")
# Cameras name their folders with three digits and a few capitals.
_CAMERA = re.compile(r"[1-9][0-9]{2}_([A-Z0-9_]{1,5}|(?i:canon|nikon|pana|fuji|apple|sony|gopro|media|olymp|msdcf))")
_MONTHS = (
    "jan(uary|uar|vier)?|feb(ruary|ruar|rero)?|f[eé]vrier|mar(ch|s|zo)?|m[aä]rz|apr(il|ile)?|a[bv]ril|ma[yi]o?|maggio"
    "|jun(e|i|io)?|juin|giugno|jul(y|i|io)?|juillet|luglio|aug(ust)?|ao[uû]t|agosto|sep(t|tember|tembre|tiembre)?"
    "|o[ck]t(ober|obre|ubre)?|nov(ember|embre|iembre)?|d[eé][cz](ember|embre)?|diciembre|enero|gennaio"
)
_DATE = re.compile(
    rf"([12]?[0-9]|3[01])_(.*[ _.-])?({_MONTHS})(?![^\W\d_]).*|\d+_\d{{1,2}}(?![^\W_]).*|.*(?<!\d)(19|20)\d\d(?!\d).*",
    re.IGNORECASE,
)
_AMOUNT = re.compile(
    r"\d+_(px|[mc]m|k|mp|dpi|fps|percent|x ?\d+|(day|week|month|year)s?|photos|pictures|pics|images)(?![^\W_]).*",
    re.IGNORECASE,
)
_PICTURE_SIDE = re.compile(r"(256|384|448|480|512|576|640|704|720|768|832|896|960)_.*")
_SHORTEST_NUMBERED_SERIES = 3


@dataclass(frozen=True)
class KohyaFolder:
    repeats: int
    prompt: str

    def __str__(self) -> str:
        return f"{self.repeats}_{self.prompt}"


class FolderNames:
    """Reads the folders above a source's pictures, the source's own included.

    A name is kohya's only on evidence: `words` are the user's prompt and trigger, `captioned` are the pictures with
    captions, and `expected` says that nothing else could give the pictures a prompt.
    """

    def __init__(
        self, root: Path, pictures: Iterable[str], captioned: Collection[str], words: str, expected: bool
    ) -> None:
        self._words, self._expected = words, expected
        whole = Path(os.path.abspath(root))
        self._root, self._above_root = whole.name, whole.parent.name
        self._captioned = {folder for picture in captioned for folder in self._folders_above(picture)}
        folders = dict.fromkeys(folder for picture in pictures for folder in self._folders_above(picture))
        numbered = {path: _numbered(posixpath.basename(path)) for path in folders}
        self._numbered = {path: folder for path, folder in numbered.items() if folder}
        self._siblings: dict[str, list[KohyaFolder]] = defaultdict(list)
        for path, folder in self._numbered.items():
            self._siblings[posixpath.dirname(path)].append(folder)
        self._taken = {path: folder for path, folder in self._numbered.items() if self._is_kohyas(path, folder)}

    def of(self, picture: str) -> KohyaFolder | None:
        """The nearest of kohya's folders above the picture."""
        for path in reversed(self._folders_above(picture)):
            if path in self._taken:
                return self._taken[path]
        return None

    def notes(self) -> list[str]:
        """Says how each name that could change the repeats was read."""
        notes = []
        for path, folder in self._numbered.items():
            if folder.repeats < 2:
                continue
            if path in self._taken:
                notes.append(f"The folder name `{folder}` repeats its pictures {folder.repeats} times.")
            elif not _means_something_else(folder):
                notes.append(
                    f"The folder name `{folder}` is not taken for repeats. "
                    f"To repeat its pictures, make it a source with `repeats: {folder.repeats}`."
                )
        return notes

    def _folders_above(self, picture: str) -> list[str]:
        parts = [self._root, *picture.split("/")]
        return ["/".join(parts[:count]) for count in range(1, len(parts))]

    def _is_kohyas(self, path: str, folder: KohyaFolder) -> bool:
        if folder.repeats == 0 and path == self._root:
            return False  # The user asked for this very folder.
        if _means_something_else(folder):
            return holds(self._words, folder.prompt)
        parent = posixpath.dirname(path)
        if (posixpath.basename(parent) or self._above_root).lower() in ("img", "reg"):
            return True
        words = folder.prompt.replace("_", " ").split()
        if any(map(is_identifier, words)):
            return True
        numbers = sorted(sibling.repeats for sibling in self._siblings[parent])
        is_a_series = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        is_a_series = is_a_series and (len(numbers) >= _SHORTEST_NUMBERED_SERIES or numbers == [1, 2])
        if folder.repeats == 0 or is_a_series:
            return False
        is_named = all(holds(self._words.casefold(), word.casefold()) for word in words)
        return is_named or self._expected or path in self._captioned


def _numbered(name: str) -> KohyaFolder | None:
    match = _NUMBERED.fullmatch(name)
    return KohyaFolder(int(match[1]), match[2]) if match else None


def _means_something_else(folder: KohyaFolder) -> bool:
    if " " in folder.prompt and is_identifier(folder.prompt.split()[0]):
        return False
    return any(pattern.fullmatch(str(folder)) for pattern in (_CAMERA, _DATE, _AMOUNT, _PICTURE_SIDE))
