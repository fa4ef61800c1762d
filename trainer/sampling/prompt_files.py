"""Prompt files, as kohya's scripts read them: lines with options, or the same as TOML or JSON. Needs no torch."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.events import warn
from trainer.files import read_text
from trainer.recipe.prompts import Prompt, prompt_from, split_options, unused_keys

__all__ = ["Prompt", "read_prompts"]

_LARGEST_FILE = 1_000_000


def read_prompts(path: Path) -> list[Prompt]:
    text, kind = read_text(path, _LARGEST_FILE), path.suffix.lower()
    entries: dict[str, Any] = {}
    if kind in (".toml", ".json"):
        entries = {f"Prompt {number} of {path}": entry for number, entry in enumerate(_listed(text, path), 1)}
    else:
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                entries[f"Line {number} of {path}"] = line
    prompts = []
    unused: set[str] = set()
    for place, entry in entries.items():
        values = split_options(entry) if isinstance(entry, str) else entry
        prompts.append(prompt_from(values, place))
        unused |= unused_keys(values)
    if unused:
        warn(f"These options in {path} have no effect here, and are not drawn as words: {', '.join(sorted(unused))}.")
    return prompts


def _listed(text: str, path: Path) -> list[Any]:
    try:
        if path.suffix.lower() == ".json":
            entries = json.loads(text)
        else:
            shared = tomllib.loads(text)["prompt"]
            subsets = shared.pop("subset")
            entries = [shared | subset for subset in subsets]
        if isinstance(entries, list) and all(isinstance(entry, str | dict) for entry in entries):
            return entries
        problem = "it is not a list of prompts"
    except ValueError as error:
        problem = str(error)
    except (KeyError, TypeError, AttributeError):
        problem = "it has no [[prompt.subset]] tables"
    raise BadInput(f"{path} is not a prompt file: {problem}.", "Correct it, or use a .txt file with a prompt a line.")
