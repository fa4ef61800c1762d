"""Named tensors that are read and written one at a time, so that no model has to fit in RAM."""

import json
import math
import mmap
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.errors import BadInput
from trainer.files import appearing_whole
from trainer.seeds import digest

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LARGEST_HEADER = 100_000_000
_FINGERPRINT_VALUES = 256


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    """Often a read-only view of a mapped file: copy it before changing it."""

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Weights = Mapping[str, LazyTensor]


def open_safetensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns the tensors and the metadata, having read only the header.

    The mapping is read-only. A private writable one, as the safetensors library makes, counts against the
    system's commit limit and fails for a file larger than RAM.
    """
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 8 + int.from_bytes(mapped[:8], "little")
        if start > min(len(mapped), _LARGEST_HEADER):
            raise ValueError("its header is missing or cut short")
        header = json.loads(mapped[8:start])
        metadata = header.pop("__metadata__", None) or {}
        return {name: _mapped_tensor(mapped, start, entry) for name, entry in header.items()}, metadata
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is not a whole safetensors file: {error}.", "Download or copy it again.") from None


def write_safetensors(path: Path, tensors: Weights, metadata: Mapping[str, str] | None = None) -> None:
    """Holds one tensor at a time. Tensors are read widest type first, and otherwise in the order given."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    ordered, offset = writing_order(tensors), 0
    for name in ordered:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with appearing_whole(path) as hidden, hidden.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in ordered:
            file.write(raw_bytes(tensors[name].read().cpu().to(tensors[name].dtype)))


def writing_order(tensors: Weights) -> list[str]:
    """Widest types first, which keeps every tensor aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data


def fingerprint(weights: Weights) -> str:
    """Identifies a model by the start of every tensor, which costs one page each and survives copying."""
    starts = {
        name: tensor.read().reshape(-1)[:_FINGERPRINT_VALUES].float().cpu().numpy().tobytes().hex()
        for name, tensor in weights.items()
    }
    return digest(starts)


def commonest_dtype(tensors: Iterable[LazyTensor]) -> torch.dtype:
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + math.prod(tensor.shape)
    return max(sizes, key=sizes.__getitem__)


def _mapped_tensor(mapped: mmap.mmap, start: int, entry: dict) -> LazyTensor:
    shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
    begin, end = entry["data_offsets"]
    if start + end > len(mapped):
        raise ValueError(f"it is truncated, at {len(mapped):,} bytes")
    if begin < 0 or end - begin != math.prod(shape) * dtype.itemsize:
        raise ValueError("its header contradicts itself")
    return LazyTensor(shape, dtype, partial(_view, mapped, start + begin, shape, dtype))


def _view(mapped: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):  # torch warns that the buffer is read-only
        return torch.frombuffer(mapped, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
