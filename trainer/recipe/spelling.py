"""Values as people type them, turned into what the schema takes wherever the meaning is evident."""

import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from trainer.recipe import keys
from trainer.recipe.keys import Key
from trainer.recipe.problems import TOKEN_ADVICE, Problems

_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_PASSWORD_IN_URL = re.compile(r"://[^/\s@]+@")
_GIGABYTES = re.compile(r"(\d+(?:\.\d+)?)\s*g(?:i?b)?")
_COUNT = re.compile(r"(\d+(?:\.\d+)?)\s*(epoch|step)s?")
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off", "none")


def tidy(value: Any, problems: Problems, key: Key = ()) -> Any:
    """Also reports unknown keys and drops them, so that the checks between the other keys still run."""
    if isinstance(value, Mapping) and "object" in keys.kinds(key):
        known = keys.children(key)
        for name in value:
            if name not in known:
                problems.add_unknown((*key, str(name)))
        given = {name: item for name, item in value.items() if name in known and item is not None}
        return {name: tidy(item, problems, (*key, name)) for name, item in given.items()}
    if isinstance(value, list | tuple):
        return [tidy(item, problems, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if _TOKEN.search(value) or (keys.is_path(key) and _PASSWORD_IN_URL.search(value)):
            problems.add(key, TOKEN_ADVICE)
        if keys.is_text(key):
            return _text(value, problems, key)
    if isinstance(value, str | bool) and keys.forms(key):
        return _word(value, problems, key)
    return value


def _text(value: str, problems: Problems, key: Key) -> str:
    if keys.is_path(key):
        if not value.strip():
            problems.add(key, "is empty. Give a value, or leave the key out")
        elif re.search(r"[\x00-\x1f]", value):
            problems.add(key, "holds a tab, line break or other control character. Write paths with forward slashes")
            return value
        return os.path.expanduser(value)
    if key == ("samples", "size"):
        return re.sub(r"\s*[xX*\u00d7]\s*", "x", value.strip())
    return value


def _word(value: str | bool, problems: Problems, key: Key) -> Any:
    word = unicodedata.normalize("NFKC", str(value)).strip().lower()
    choices, kinds = keys.choices(key), keys.kinds(key)
    if word in choices:
        return word
    if word in _YES + _NO and "boolean" in kinds:
        return word in _YES
    if word in _YES and "all" in choices:
        return "all"
    if word in _NO and ("none" in choices or "all" in choices):
        return "none" if "none" in choices else 0
    if key in [("memory", "vram"), ("memory", "ram")] and (size := _GIGABYTES.fullmatch(word)):
        return float(size[1])
    if "`N epochs`" in keys.accepted(key) and (count := _COUNT.fullmatch(word)):
        return f"{count[1]} epochs" if count[2] == "epoch" else count[1]
    if isinstance(value, bool):  # pydantic would take it for 1 or 0.
        problems.add(key, f"must be {keys.accepted(key)}, not `{word}`")
    return value
