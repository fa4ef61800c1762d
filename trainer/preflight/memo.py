"""Traces kept on disk, so that planning the same thing again imports no model code."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError

import trainer
from trainer.files import appearing_whole, user_cache
from trainer.seeds import digest

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def remembered(kind: type[T], key: object, compute: Callable[[], T]) -> T:
    path, adapter = user_cache() / "traces" / f"{digest(_code_identity(), key)}.json", _adapter(kind)
    with contextlib.suppress(OSError, ValidationError):
        return adapter.validate_json(path.read_bytes())
    value = compute()
    with contextlib.suppress(OSError), appearing_whole(path, durable=False) as hidden:
        hidden.write_bytes(adapter.dump_json(value))
    return value


@cache
def _code_identity() -> str:
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(trainer.__file__).parent.rglob("*.py"))]
    versions = [importlib.metadata.version(name) for name in ("torch", "diffusers", "transformers", "peft")]
    return digest(sources, versions, torch.get_num_threads())
