"""Which file a picture's caption must be written to, for training to read it as that picture's and no other's."""

import os
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path

from trainer.data.folder_captions import owner_of
from trainer.data.matching import Companions
from trainer.data.walk import is_picture, stem, suffix


def sidecars_for(pictures: list[Path]) -> list[Path]:
    """For `a.jpg`, the text file that training looks at first, if there is one. Otherwise `a.txt`.

    Where another picture would read `a.txt` too, it is `a.jpg.txt`.
    """
    folder_at = cache(_Folder)
    return [picture.with_name(folder_at(picture.parent).sidecar_of(picture.name)) for picture in pictures]


class _Folder:
    def __init__(self, path: Path) -> None:
        with os.scandir(path) as scan:
            is_folder = {entry.name: entry.is_dir() for entry in scan}
        files = sorted(name for name in is_folder if not is_folder[name])
        self._folders = {_key(name) for name in is_folder if is_folder[name]}
        self._readers = Counter(_key(each) for name in files if is_picture(name) for each in (name, stem(name)))
        self._owners = {name: owner_of(_composed(name)) for name in files if suffix(name) == ".txt"}
        self._texts = Companions((owner, name) for name, owner in self._owners.items())

    def sidecar_of(self, picture: str) -> str:
        present, short = self._texts.all_of(_composed(picture)), f"{stem(picture)}.txt"
        if self._readers[_key(stem(picture))] > 1:
            own = [name for name in present if self._owners[name] == _composed(picture)]
            return own[0] if own else f"{picture}.txt"
        if present:
            return present[0]
        return short if owner_of(short) == stem(picture) and _key(short) not in self._folders else f"{picture}.txt"


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _key(name: str) -> str:
    return _composed(name).casefold()
