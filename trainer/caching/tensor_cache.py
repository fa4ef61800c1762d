"""Tensors on disk, by a key that names everything they depend on."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch

from trainer.families.parts.component import Fields
from trainer.files import appearing_whole
from trainer.recovery import DamagedCache

FORMAT = 1


class TensorCache:
    """An entry is a safetensors file followed by its CRC-32. Entries of other formats are simply not found."""

    def __init__(self, root: Path, kind: str) -> None:
        self.folder = root / f"{kind}-v{FORMAT}"

    def missing(self, keys: Iterable[str]) -> list[str]:
        present = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
        return [key for key in keys if key not in present]

    def write(self, key: str, fields: Fields) -> None:
        data = safetensors.torch.save({name: tensor.clone().contiguous() for name, tensor in fields.items()})
        with appearing_whole(self.folder / key, durable=False) as hidden:
            hidden.write_bytes(data + _checksum(data))

    def read(self, key: str) -> Fields:
        data = self._intact(key)
        if data is None:
            raise DamagedCache()
        return safetensors.torch.load(data)

    def remove(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def remove_damaged(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._intact(key) is None:
                self.remove(key)

    def _intact(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / key).read_bytes()
        except FileNotFoundError:
            return None
        data = stored[:-4]
        return data if data and stored[-4:] == _checksum(data) else None


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
